import itertools
import signal
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
from checkpoints import EOS, VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer
from traffic import record_calls

from headway import (
    Chat,
    EngineConfig,
    InvalidRequestError,
    LLMEngine,
    RequestOutput,
    SamplingParams,
    SchedulingParams,
    StartupError,
    StructuredOutputs,
)
from headway.engine.core.engine_core import EngineCore
from headway.engine.core.sampling_state import SamplingState
from headway.engine.models.layers.decoder import Decoder
from headway.engine.process.messages import StepReport
from headway.engine.processing.outputs import join_choices
from headway.sampling.matchers import GrammarError

SHORT = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)


@pytest.fixture
def engine(tiny_model):
    return LLMEngine(EngineConfig(tiny_model, max_num_seqs=1, max_model_len=64))


def test_urgent_request_finishes_first(engine):
    bulk = engine.add_request("hello", SHORT, priority=1)
    engine.step()
    urgent = engine.add_request("world", SHORT, priority=-1)
    finished = []
    while engine.has_unfinished_requests():
        finished += [(output.request_id, output.preemptions) for output in engine.step() if output.finish_reason]
    assert finished == [(urgent, 0), (bulk, 1)]


def test_generate_keeps_the_outputs_of_other_requests(engine):
    other = engine.add_request("hello", SHORT)
    (output,) = engine.generate(["world"], SHORT)
    assert len(output.token_ids) == 5
    assert engine.has_unfinished_requests()
    assert [output.request_id for output in engine.step()] == [other] * 5


def test_aborted_request_gives_no_more_output(engine):
    request_id = engine.add_request("hello", replace(SHORT, n=2))
    engine.step()
    engine.abort_request(request_id)
    assert not engine.has_unfinished_requests()
    assert engine.step() == []


def test_generate_gives_an_output_for_each_choice_of_each_prompt(engine):
    params = SamplingParams(max_tokens=9, seed=1, ignore_eos=True)
    outputs = engine.generate(["hello", "world"], replace(params, n=2))
    assert [(output.request_id, output.index) for output in outputs] == [(0, 0), (0, 1), (2, 0), (2, 1)]
    assert [each.token_ids for each in outputs[::2]] == [
        each.token_ids for each in engine.generate(["hello", "world"], params)
    ]
    with pytest.raises(ValueError, match="several choices"):
        RequestOutput.join(outputs[:2])


@pytest.mark.parametrize(("caching", "sharers"), [(True, [0, 0, 0, 3, 3, 5, 6, 6]), (False, [0, 0, 2, 3, 3, 5, 6, 6])])
def test_requests_share_a_scope_by_salt_and_choices_always_do(tiny_model, monkeypatch, caching, sharers):
    engine = LLMEngine(EngineConfig(tiny_model, enable_prefix_caching=caching))
    calls = record_calls(monkeypatch, EngineCore, "add")
    for salt, n in ((None, 2), (None, 1), ("\ud83d", 2), ("\ud83e", 1), ("unsalted", 2)):
        engine.add_request("hello", SamplingParams(n=n), cache_salt=salt)
    scopes = [request.cache_scope or object() for (request,) in calls]
    assert [scopes.index(scope) for scope in scopes] == sharers


def test_choices_share_their_prompt_even_without_caching(tiny_model):
    engine = LLMEngine(EngineConfig(tiny_model, enable_prefix_caching=False))
    for _ in range(2):
        assert [output.cached_tokens for output in engine.generate([[3] * 40], replace(SHORT, n=3))] == [0, 32, 32]


def test_stop_string_drops_the_later_tokens_of_its_step(engine, monkeypatch):
    def several_at_once(core):
        reports = [step(core) for _ in range(4)]
        return StepReport([token for report in reports for token in report.tokens], reports[-1].load)

    step, letter = EngineCore.step, byte_level_tokenizer().convert_tokens_to_ids("x")
    monkeypatch.setattr(EngineCore, "step", several_at_once)
    engine.add_request("hi", SamplingParams(logit_bias={letter: 100}, stop="xx"))
    assert [output.finish_reason for output in engine.step()] == [None, "stop"]
    assert not engine.has_unfinished_requests()


def test_interrupted_step_changes_no_answer(engine, monkeypatch):
    params = SamplingParams(max_tokens=6, seed=1, logprobs=0, ignore_eos=True)
    (expected,) = engine.generate(["hello"], params)
    engine.add_request("hello", params)
    outputs = engine.step() + engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "embed", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert RequestOutput.join(outputs).logprobs == expected.logprobs


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def before_each_call(monkeypatch, owner, name, action):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: action() or method(*arguments))


def run_out(engine, outputs, step):
    for _ in range(20):
        outputs += step() if engine.has_unfinished_requests() else []
    assert not engine.has_unfinished_requests()
    return [(each.text, each.logprobs, each.finish_reason) for each in join_choices(outputs)]


@pytest.mark.parametrize("is_signal", [True, False], ids=["ctrl-c", "any exception"])
def test_interruption_at_any_line_of_a_step_loses_and_repeats_nothing(tiny_model, ctrl_c, is_signal):
    engine = LLMEngine(EngineConfig(tiny_model, max_num_seqs=2))
    params = SamplingParams(n=2, max_tokens=3, seed=1, logprobs=0, ignore_eos=True, stop="never")
    files = ("llm_engine.py", "output_processor.py", "detokenizer.py")

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(files) or frame.f_code is LLMEngine.step.__code__:
            return None
        if event == "line" and next(lines) == chosen:
            if not is_signal:
                raise KeyboardInterrupt
            ctrl_c()
        return trace

    def step():
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            return engine.step()
        except KeyboardInterrupt:
            interruptions.append(chosen)
            return []
        finally:
            sys.settrace(previous)

    def run():
        engine.add_request("hello", params)
        return run_out(engine, engine.step(), step)

    lines, chosen, interruptions = itertools.count(), None, []
    expected = run()
    for chosen in itertools.count(0, 7 if is_signal else 1):
        lines = itertools.count()
        assert run() == expected, chosen
        if next(lines) <= chosen:
            break
        assert interruptions[-1] == chosen
    assert chosen > 100


def test_ctrl_c_lets_the_step_end_unless_it_is_pressed_again(engine, monkeypatch, ctrl_c):
    adds = record_calls(monkeypatch, EngineCore, "add")
    engine.add_request("hello", SHORT)
    for presses, outputs, recomputed in ((1, 2, False), (2, 1, True)):
        with monkeypatch.context() as patch:
            for _ in range(presses):
                before_each_call(patch, Decoder, "embed", ctrl_c)
            with pytest.raises(KeyboardInterrupt):
                engine.step()
        assert (len(engine.step()), len(adds) > 1) == (outputs, recomputed)


def test_ctrl_c_hides_no_request_s_error(engine, monkeypatch, ctrl_c):
    engine.add_request("hello", SamplingParams(structured_outputs=StructuredOutputs(regex="a+")))
    monkeypatch.setattr(SamplingState, "guided", Mock(side_effect=GrammarError("A dead end.")))
    before_each_call(monkeypatch, Decoder, "embed", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert engine.has_unfinished_requests()
    with pytest.raises(InvalidRequestError, match="A dead end"):
        engine.step()
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize("method", ["add", "step"])
def test_interrupted_generate_leaves_none_of_its_requests_behind(engine, monkeypatch, ctrl_c, method):
    before_each_call(monkeypatch, EngineCore, method, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(["hello", "world"], replace(SHORT, n=2))
    assert not engine.has_unfinished_requests()


def test_bad_prompt_leaves_none_of_its_list_behind(engine):
    with pytest.raises(InvalidRequestError, match="empty"):
        engine.generate(["fine", ""])
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize("prompt", [[VOCAB_SIZE], [-1], [1.0], [True], b"hi", None, [3] * 64, "x" * 10**6, Chat([])])
def test_bad_prompt_is_refused(engine, prompt):
    with pytest.raises(InvalidRequestError):
        engine.add_request(prompt)


def test_end_of_sequence_and_stop_tokens_end_the_text_unseen(engine):
    def run(token_id, **params):
        (output,) = engine.generate(["hi"], SamplingParams(max_tokens=3, logit_bias={token_id: 100}, **params))
        return output.text, output.completion_tokens, output.finish_reason

    letter = byte_level_tokenizer().convert_tokens_to_ids("x")
    assert run(EOS) == ("", 1, "stop")
    assert run(EOS, ignore_eos=True) == ("", 3, "length")
    assert run(letter, stop_token_ids=[letter], ignore_eos=True) == ("", 1, "stop")
    assert run(letter, stop="xx") == ("", 2, "stop")
    assert run(letter, stop="xxxy") == ("xxx", 3, "length")
    assert not engine.has_unfinished_requests()


def test_text_and_chat_each_get_exactly_one_bos(engine):
    def count(text):
        return len(byte_level_tokenizer().encode(text, add_special_tokens=False))

    text, chat = engine.generate(["hello", Chat([{"role": "user", "content": "hello"}])], SHORT)
    assert (text.prompt_tokens, chat.prompt_tokens) == (1 + count("hello"), 1 + count("user: hello\nassistant:"))


def test_every_accepted_request_finishes_in_a_cache_of_one_block(tiny_model, caplog):
    engine = LLMEngine(EngineConfig(tiny_model, kv_cache_memory_bytes=10_000))
    assert "cut from 512 to 16 tokens" in caplog.text
    outputs = engine.generate([[3] * length for length in range(1, 16)], SamplingParams(max_tokens=99, ignore_eos=True))
    assert [output.completion_tokens for output in outputs] == list(range(15, 0, -1))
    with pytest.raises(InvalidRequestError, match="maximum context length is 16"):
        engine.add_request([3] * 16)


def test_engine_seed_makes_unseeded_requests_repeatable_but_distinct(tiny_model):
    def run(seed):
        outputs = LLMEngine(EngineConfig(tiny_model, seed=seed)).generate(["hi", "hi"], SamplingParams(max_tokens=9))
        return [output.token_ids for output in outputs]

    first = run(5)
    assert first == run(5) != run(6)
    assert first[0] != first[1]


def test_targets_order_requests_and_are_judged(tiny_model):
    engine, one_token = LLMEngine(EngineConfig(tiny_model, max_num_seqs=1)), SamplingParams(max_tokens=1)
    for ttft_slo_ms in (None, 0.001, 1e6):
        engine.add_request("hello", one_token, scheduling=SchedulingParams(ttft_slo_ms=ttft_slo_ms))
    outputs = [output for _ in range(3) for output in engine.step()]
    assert [(output.request_id, output.slo_met) for output in outputs] == [(2, True), (0, None), (1, False)]
    with pytest.raises(InvalidRequestError, match="max_queue_ms needs AsyncLLMEngine"):
        engine.add_request("hello", scheduling=SchedulingParams(max_queue_ms=5))
    with pytest.raises(StartupError, match="max_num_queued_reqs needs AsyncLLMEngine"):
        LLMEngine(EngineConfig(tiny_model, max_num_queued_reqs=0))


def test_tokenizer_may_come_from_another_folder(tiny_model, tmp_path):
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    (output,) = LLMEngine(EngineConfig(tiny_model, tokenizer=tmp_path)).generate(
        ["the fox"], SamplingParams(max_tokens=1)
    )
    assert output.prompt_tokens == len(sentencepiece_tokenizer().encode("the fox")) == 7
