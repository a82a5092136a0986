"""An image that fails only in the engine process ends its own request, as an invalid one."""

import pytest
from in_process import stepped_engine
from msgspec.structs import replace

from headway import EngineConfig, InvalidRequestError, LLMEngine, SamplingParams
from headway.engine.core.engine_core import EngineCore

SHORT = SamplingParams(max_tokens=3, ignore_eos=True)


@pytest.fixture(autouse=True)
def _first_request_has_a_bad_image(monkeypatch):
    step = EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda *given: replace(step(*given), bad_images={0: "No good."}))


async def test_async_engine_refuses_it_and_goes_on(tiny_model):
    async with stepped_engine(EngineConfig(tiny_model)) as engine:
        with pytest.raises(InvalidRequestError, match="No good") as refusal:
            _ = [output async for output in engine.generate("Hi", SHORT)]
        assert refusal.value.param == "messages"
        assert len([output async for output in engine.generate("Hi", SHORT)]) == 3


def test_sync_engine_raises_it_and_goes_on(tiny_model):
    engine = LLMEngine(EngineConfig(tiny_model))
    with pytest.raises(InvalidRequestError, match=r"No good. \(request 0\)") as refusal:
        engine.generate(["Hi"], SHORT)
    assert refusal.value.param == "messages"
    assert engine.generate(["Hi"], SHORT)[0].completion_tokens == 3
