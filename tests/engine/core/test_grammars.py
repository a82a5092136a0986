"""A model with random weights writes anything that it is allowed to, which makes it a hard test of a grammar."""

import collections
import dataclasses
import json
import os
import random
import re
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
from checkpoints import EOS, VOCAB_SIZE, save_tiny_model, sentencepiece_tokenizer
from serving import wait_until
from traffic import TINY_TOKEN_BYTES, random_requests, run_alone, run_crowded, watch_shortcuts

from headway import EngineConfig, InvalidRequestError, LLMEngine, SamplingParams, StructuredOutputs
from headway.engine.core import grammar_compiler
from headway.engine.core.grammar_compiler import GrammarCompiler
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.process.messages import Vocabulary
from headway.sampling.grammar import Grammar, Guide, to_lark
from headway.sampling.matchers import GrammarError
from headway_kernels.cpu import backend as cpu_backend
from headway_kernels.cpu.backend import CpuBackend

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["é", "<s>"]}, "count": {"type": "integer", "minimum": 3, "maximum": 12}},
    "required": ["kind", "count"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def engine(request, tiny_model, tmp_path_factory):
    if request.param == "sentencepiece":
        tiny_model = save_tiny_model(tmp_path_factory.mktemp("sentencepiece"))
        sentencepiece_tokenizer().save_pretrained(tiny_model)
    return LLMEngine(EngineConfig(tiny_model))


def texts(engine, settings=None, **form):
    params = SamplingParams(n=8, seed=0, structured_outputs=StructuredOutputs(**form), **settings or {})
    outputs = engine.generate(["hello"], params)
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"a/b\n[0-9]{2,4} (x|y)"}, r"a/b\n[0-9]{2,4} (x|y)"),
        ({"choice": ["🌶你好", ' the "dog"', "</s>", ""]}, '🌶你好| the "dog"|</s>|'),
        ({"choice": ["\ud83d"]}, "\ufffd"),
        ({"choice": [f"label {number}" for number in range(5000)]}, r"label \d{1,4}"),
        ({"grammar": 'root ::= "<" "s" ">" tail\ntail ::= "a" | "b" [0-9]'}, "<s>(a|b[0-9])"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": {"const": {"a": [1, 2]}}, "whitespace_pattern": ""}, r'\{"a":\[1,2\]\}'),
    ],
    ids=["regex", "choice", "surrogate", "long choice", "gbnf", "lark", "compact"],
)
def test_text_follows_the_grammar(engine, form, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(engine, **form))


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["object", "text"])
def test_json_follows_the_schema(engine, schema):
    answers = [json.loads(text) for text in texts(engine, json=schema)]
    assert {answer["kind"] for answer in answers} <= {"é", "<s>"}
    assert all(3 <= answer["count"] <= 12 and len(answer) == 2 for answer in answers)


def test_grammar_outweighs_bias_and_min_tokens(engine):
    settings = {"logit_bias": {EOS: 100, 40: 100}, "min_tokens": 5}
    assert {len(text) for text in texts(engine, settings, regex="[0-9]{1,9}")} == {5}
    assert {len(text) for text in texts(engine, settings, regex="[0-9]{2}")} == {2}
    assert {len(text) for text in texts(engine, settings | {"ignore_eos": True}, regex="[0-9]{1,9}")} == {9}


@pytest.mark.parametrize("grammar", ["start: start", "start: <unknown>"])
def test_grammar_that_cannot_be_followed_is_refused_at_once(engine, grammar):
    with pytest.raises(InvalidRequestError, match="structured_outputs can't be enforced"):
        engine.add_request("hello", SamplingParams(structured_outputs=StructuredOutputs(grammar=grammar)))
    assert not engine.has_unfinished_requests()


def test_long_chain_of_references_does_not_overflow_the_stack(engine):
    chain = {str(link): {"allOf": [{"$ref": f"#/$defs/{link + 1}"}]} for link in range(5000)}
    assert set(texts(engine, json={"$ref": "#/$defs/0", "$defs": chain | {"5000": {"const": 7}}})) == {"7"}


def test_grammar_that_fails_midway_ends_only_its_own_request(engine, monkeypatch):
    plain = SamplingParams(max_tokens=6, ignore_eos=True, seed=1)
    (expected,) = engine.generate(["hello"], plain)
    engine.add_request("hello", SamplingParams(n=2, structured_outputs=StructuredOutputs(regex="a{50}")))
    other, outputs = engine.add_request("hello", plain), engine.step()
    monkeypatch.setattr(Guide, "allowed_after", Mock(side_effect=GrammarError("out of fuel")))
    with pytest.raises(InvalidRequestError, match="out of fuel"):
        engine.step()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert sum((output.token_ids for output in outputs if output.request_id == other), ()) == expected.token_ids


def compiled(model, lark, size=VOCAB_SIZE, prefill=""):
    compiler = GrammarCompiler(Vocabulary(Path(model, "tokenizer.json").read_text(), size, [EOS]))
    compiler.compile_now(grammar := Grammar(lark, prefill))
    return compiler.recall(grammar)


def allowed_first(guide):
    bits = int.from_bytes(guide.copy().allowed_after([]), "little")
    return {token_id for token_id in range(bits.bit_length()) if bits >> token_id & 1}


def test_tokenizer_with_more_ids_than_the_model_is_guided_within_the_models(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(tmp_path)
    size = len(tokenizer) - 1
    assert allowed_first(compiled(tmp_path, "start: /[0-9]/", size)) == allowed_first(
        compiled(tmp_path, "start: /[0-9]/", size + 1)
    )
    assert max(allowed_first(compiled(tmp_path, "start: <[*]>", size))) == size - 1
    with pytest.raises(GrammarError, match="the tokenizer has, but the model doesn't"):
        compiled(tmp_path, "start: <image_soft_token>", size)


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ("aé", "[0-9]{2}"),
        ("\n aé1", "[0-9]"),
        ("aé12", ""),
        ("So: a", "aé[0-9]{2}"),
        (" ", "aé[0-9]{2}"),
        ("answer:", "aé[0-9]{2}"),
    ],
    ids=["beginning", "indented", "whole", "lead-in", "blank", "lead-in that begins alike"],
)
def test_grammar_goes_on_from_the_prefill(tiny_model, prefill, rest):
    guide = compiled(tiny_model, "start: /aé[0-9]{2}/", prefill=prefill)
    assert allowed_first(guide) == allowed_first(compiled(tiny_model, f"start: /{rest}/" if rest else 'start: ""'))


SPACED_KEY = to_lark(
    StructuredOutputs(json={"properties": {"a b": {"enum": [7]}}, "required": ["a b"], "type": "object"})
)


@pytest.mark.parametrize("prefill", ['{\r\n\n"a b":  ', '```json\n{"a b":', 'Not {x} or [1], but: { "a b" :'])
def test_json_goes_on_whatever_its_spacing_and_its_lead_in(tiny_model, prefill):
    expected = allowed_first(compiled(tiny_model, SPACED_KEY, prefill='{"a b":'))
    assert allowed_first(compiled(tiny_model, SPACED_KEY, prefill=prefill)) == expected
    assert expected != allowed_first(compiled(tiny_model, SPACED_KEY))


def test_object_that_breaks_its_schema_is_refused_with_the_place(tiny_model):
    with pytest.raises(GrammarError, match="begins an object, but breaks it at '8,'"):
        compiled(tiny_model, SPACED_KEY, prefill=' { "a b": 8,')


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: start", r"^it leads to a point at which no token is allowed\.$"),
        ('start: %json {"oneOf": [{"minimum": 1}, {"maximum": 2}]}', r"oneOf may overlap\. Use anyOf\.$"),
        ("start: %json " + '{"items": ' * 200 + "{}" + "}" * 200, "nested more than 127 levels"),
        (r"start: /a\bc/", r"a regex can't have \\b"),
        ("start: /(?=fuel)a/", "look-around.* is not supported$"),
        ("start: fuel", "fuel"),
        ("start:" + ' "a"?' * 21000, "too ambiguous"),
    ],
    ids=["dead end", "oneOf", "deep", "word boundary", "lookahead", "unknown rule", "ambiguous"],
)
def test_message_names_the_cause_and_none_of_llguidances_insides(tiny_model, grammar, cause):
    with pytest.raises(GrammarError, match=cause) as caught:
        compiled(tiny_model, grammar)
    assert not re.search(r"non-verbose|coerce|limits\.|\^$", str(caught.value))


def core_of(model, *, overlap=None, **settings):
    core, _ = load_core(EngineConfig(model, **settings), overlap=overlap)
    core.compiler = GrammarCompiler(Vocabulary(Path(model, "tokenizer.json").read_text(), VOCAB_SIZE, [EOS]))
    return core


def guided(request, lark="start: /([a-c]{3} [0-9]){20}/"):
    params = dataclasses.replace(request.params, min_tokens=4)
    return msgspec.structs.replace(request, grammar=Grammar(lark), params=params, stop_token_ids=frozenset([EOS]))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_preemption_overlap_and_drafts_give_the_tokens_of_a_lone_run(tiny_model, monkeypatch, device):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    watch_shortcuts(monkeypatch)
    rng = random.Random(1)
    requests = [guided(each) if each.request_id % 2 else each for each in random_requests(rng, 20)]
    tight = {"max_num_batched_tokens": 9, "kv_cache_memory_bytes": 112 * TINY_TOKEN_BYTES, "swap_space": 0}
    core = core_of(tiny_model, overlap=True, device=device, speculative_ngram=4, **tight)
    core.compiler.compile_now(requests[1].grammar)
    samples, _, load = run_crowded(core, requests, rng, abort_rate=0)
    assert load.preemptions >= 5
    assert samples == {request.request_id: run_alone(core, request) for request in requests}
    received = [sample.token_id for sample in samples[1][:6]]
    resubmitted = msgspec.structs.replace(requests[1], token_ids=requests[1].token_ids + received)
    assert run_alone(core, resubmitted) == samples[1][6:]


@pytest.fixture
def slow_compiler(monkeypatch):
    """Each `release` lets one grammar through."""
    gate, compiled = threading.Semaphore(0), Guide.compiled
    monkeypatch.setattr(grammar_compiler, "THREADS", 1)
    monkeypatch.setattr(Guide, "compiled", lambda *arguments: gate.acquire(timeout=60) and compiled(*arguments))
    return gate


def test_steps_go_on_while_a_grammar_compiles(tiny_model, slow_compiler):
    core, (plain, other) = core_of(tiny_model), random_requests(random.Random(0), 2)
    core.add(guided(other))
    assert len(run_alone(core, plain)) > 1
    assert core.is_compiling
    slow_compiler.release()
    wait_until(lambda: core.has_work)
    assert not core.step().failures
    assert not core.is_compiling


class GatedCompiler(GrammarCompiler):
    """Each grammar compiles until it is `finish`ed."""

    def __init__(self):
        super().__init__(Vocabulary("{}", 0, []))
        self.gates, self.begun = collections.defaultdict(threading.Event), []

    def add(self, number, lark, priority=0, tenant=""):
        self.gates[lark].clear()
        self.submit(number, Grammar(lark), priority, tenant)

    def finish(self, lark):
        self.gates[lark].set()
        wait_until(lambda: self._finished)
        return self.take_finished()

    @property
    def running(self):
        return [job.grammar.lark for job in self._running]

    def _compile(self, grammar):
        self.begun.append(grammar.lark)
        self.gates[grammar.lark].wait(60)
        raise GrammarError("done")


@pytest.fixture
def gated():
    yield (compiler := GatedCompiler())
    for gate in compiler.gates.values():
        gate.set()


def test_grammar_starts_beside_those_that_are_worse_longer_or_unwanted(gated):
    long = ["a" * 9000, "b" * 9000, "c" * 9000]
    for number, lark in enumerate(long):
        gated.add(number, lark)
    gated.add(3, "short")
    gated.add(4, "urgent", priority=-1)
    gated.add(5, "bulk", priority=1)
    assert gated.running == [*long[:2], "short", "urgent"]
    for number in (2, 0, 1, 3, 4):
        gated.cancel(number)
    assert gated.running == [*long[:2], "short", "urgent", "bulk"]


def test_keys_take_turns_and_a_new_priority_moves_a_grammar(gated, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "THREADS", 1)
    for number, lark in enumerate(["a0", "a1", "a2", "a3", "b0", "b1"]):
        gated.add(number, lark, tenant=lark[0])
    for priority in (3, 0):
        gated.reprioritise(1, priority)
    gated.add(9, "a0", priority=5)
    gated.reprioritise(0, -1)
    assert gated.finish("a0")[0].sequence_ids == {0: -1, 9: 5}
    while gated.running:
        gated.finish(*gated.running)
    assert gated.begun == ["a0", "a1", "b0", "a2", "b1", "a3"]


@pytest.mark.skipif(sys.platform != "linux", reason="only there has a thread a niceness of its own")
def test_only_a_worse_grammar_leaves_its_core_to_a_step(gated):
    gated.add(0, "bulk", priority=1)
    gated.add(1, "urgent", priority=-1)
    gated.give_way_to(0)
    own = os.getpriority(os.PRIO_PROCESS, 0)
    niceness = [os.getpriority(os.PRIO_PROCESS, job.thread.native_id) for job in gated._running]
    assert niceness == [min(own + 10, 19), own]


def test_step_is_abandoned_for_an_urgent_request_whose_grammar_is_ready(tiny_model, monkeypatch, slow_compiler):
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", 0)
    core, (bulk, _, _, urgent) = core_of(tiny_model, max_num_seqs=1), random_requests(random.Random(0), 4)
    core.add(bulk)
    assert not core.step(Mock(has_arrival_better_than=lambda *_: True)).tokens
    core.add(guided(urgent))
    finish_compiling = Mock(
        side_effect=lambda *_: slow_compiler.release() or wait_until(lambda: core.compiler._finished)
    )
    monkeypatch.setattr(core._runner.runner._cache, "transfer", finish_compiling)  # once the step is planned
    quiet = Mock(has_arrival_better_than=lambda *_: False)
    assert not core.step(quiet).tokens
    finish_compiling.side_effect = None
    assert [token.request_id for token in core.step(quiet).tokens] == [urgent.request_id]
