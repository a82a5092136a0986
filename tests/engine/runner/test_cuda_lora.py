"""Adapters through the whole CUDA path: under the interpreter, or with --gpu on a GPU."""

import pytest
from adapters import FOR_LLAMA, merged
from checkpoints import assert_matches_transformers

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.core.startup.profiler import Profiler
from headway.engine.processing.outputs import join_choices
from headway.scheduling.cost import StepCost

TOLERANCE = {"float16": 0.04, "bfloat16": 0.3}
PROMPT = list(range(5, 10))
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=3, ignore_eos=True)


@pytest.mark.usefixtures("gpu")
def test_adapters_take_turns_in_the_slots_and_each_matches_peft(tiny_model, gpu_dtype, monkeypatch):
    monkeypatch.setattr(Profiler, "warm_up", lambda *_: None)
    monkeypatch.setattr(Profiler, "measure_step_cost", lambda *_: StepCost([1e-3, 1e-5, 1e-5, 1e-9, 1e-9]))
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 12, "swap_space": 0, "gpu_preview": "pieces"}
    loras = {"enable_lora": True, "lora_modules": FOR_LLAMA, "max_loras": 1}
    engine = LLMEngine(EngineConfig(tiny_model, device="cuda", dtype=gpu_dtype, **sizes, **loras))
    names, outputs = {engine.add_request(PROMPT, GREEDY, lora=name): name for name in (None, *FOR_LLAMA)}, []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    for number, name in names.items():
        (whole,) = join_choices([each for each in outputs if each.request_id == number])
        assert_matches_transformers(merged(tiny_model, name), PROMPT, whole, TOLERANCE[gpu_dtype])
