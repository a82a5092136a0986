"""A draft model changes no answer, whatever the schedule, and whatever the kinds of the two models' caches."""

import itertools
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
import torch
from checkpoints import FAMILIES, VOCAB_SIZE, edit_json, save_tiny_model, sentencepiece_tokenizer
from safetensors.torch import load_file, save_file
from traffic import (
    Interrupter,
    assert_crowd_gets_lone_answers,
    random_requests,
    record_calls,
    related_requests,
    run_alone,
    watch_draft_model,
)

from headway import EngineConfig, SamplingParams
from headway.cli.preflight import check_settings
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.process.messages import EngineCoreRequest, Past
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.drafting import DraftRunner
from headway.errors import StartupError
from headway_kernels.cpu.backend import CpuBackend

KINDS = {
    "states": {"model_type": "qwen3_5_text", **FAMILIES["qwen3_5_text"]},
    "only windows": {"model_type": "mistral", "sliding_window": 9},
    "mixed windows": {"model_type": "gpt_oss", **FAMILIES["gpt_oss"]},
}


@pytest.fixture
def counts(monkeypatch):
    return watch_draft_model(monkeypatch)


def altered(model, folder, change):
    shutil.copytree(model, folder)
    file = folder / "model.safetensors"
    save_file({name: change(name, weight).contiguous() for name, weight in load_file(file).items()}, file)
    return folder


def noisy(model, folder, noise=0.006):
    """It mostly agrees with the model."""
    torch.manual_seed(1)
    return altered(model, folder, lambda _, weight: weight + noise * torch.randn_like(weight))


def small_config(model, draft=None, **settings):
    speculation = draft and {"model": draft, "num_speculative_tokens": 4}
    return EngineConfig(
        model, **{"kv_cache_memory_bytes": 2**20, "num_threads": 1} | settings, speculative_config=speculation
    )


@pytest.mark.parametrize(("overlap", "swap_space"), [(False, 0), (True, 0.0001)], ids=["plain", "overlap and swap"])
def test_preemption_abandonment_and_prefix_hits_give_the_bits_of_a_lone_run(
    tiny_model, tmp_path, counts, overlap, swap_space
):
    tight = {"max_num_batched_tokens": 20, "kv_cache_memory_bytes": 200_000, "swap_space": swap_space}
    crowded, _ = load_core(small_config(tiny_model, noisy(tiny_model, tmp_path / "draft"), **tight), overlap=overlap)
    load = assert_crowd_gets_lone_answers(load_core(small_config(tiny_model))[0], crowded, 24)
    assert (load.preemptions >= 3, counts["cached"] > 100) == (True, True)
    assert counts["drafted"] > counts["accepted"] > 0.7 * counts["drafted"] > 50


@pytest.mark.parametrize("kind", KINDS)
def test_models_with_windows_or_states_draft_for_their_own_kind(tmp_path, counts, kind):
    model = save_tiny_model(tmp_path / "model", **KINDS[kind])
    crowded, _ = load_core(small_config(model, noisy(model, tmp_path / "draft", noise=0.02), max_num_seqs=3))
    assert_crowd_gets_lone_answers(load_core(small_config(model))[0], crowded, 9)
    assert counts["drafted"] > counts["accepted"] > 0.5 * counts["drafted"] > 30


@pytest.mark.parametrize("slots", [2, 32], ids=["mostly eager", "graphs"])
def test_gpu_runner_gives_the_tokens_of_the_plain_loop(tiny_model, tmp_path, counts, monkeypatch, slots):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    plain, _ = load_core(small_config(tiny_model, device="cuda", enforce_eager=True), overlap=False)
    draft = noisy(tiny_model, tmp_path / "draft")
    crowded, _ = load_core(small_config(tiny_model, draft, device="cuda", max_num_seqs=slots))
    assert_crowd_gets_lone_answers(plain, crowded, 9)
    assert counts["drafted"] > counts["accepted"] > 0.7 * counts["drafted"] > 30


def test_model_that_drafts_for_itself_is_always_right_even_when_it_samples_with_penalties(tiny_model, counts):
    core, _ = load_core(small_config(tiny_model, tiny_model))
    for request in random_requests(random.Random(1), 6):
        before = counts["accepted"]
        run_alone(
            core, msgspec.structs.replace(request, stop_token_ids=frozenset(), max_length=request.prompt_length + 40)
        )
        assert counts["accepted"] > before
    assert counts["accepted"] == counts["drafted"]


@pytest.mark.parametrize("size", [VOCAB_SIZE - 40, VOCAB_SIZE + 40])
def test_vocabularies_may_differ_in_their_padding(tiny_model, tmp_path, counts, size):
    def resized(_, weight):
        return torch.cat([weight, 2 * weight])[:size] if len(weight) == VOCAB_SIZE else weight

    draft = altered(tiny_model, tmp_path / "draft", resized)
    edit_json(draft / "config.json", vocab_size=size)
    (plain, _), (drafting, _) = load_core(small_config(tiny_model)), load_core(small_config(tiny_model, draft))
    for request in random_requests(random.Random(1), 6):
        assert run_alone(drafting, request) == run_alone(plain, request)
    assert counts["accepted"] > 0


def test_draft_model_that_gives_nans_has_none_of_its_guesses_checked(tiny_model, tmp_path, counts, monkeypatch):
    draft = altered(tiny_model, tmp_path / "draft", lambda name, weight: weight * (math.nan if "norm" in name else 1))
    runs = record_calls(monkeypatch, DraftRunner, "run")
    (plain, _), (drafting, _) = load_core(small_config(tiny_model)), load_core(small_config(tiny_model, draft))
    for request in random_requests(random.Random(1), 3):
        assert run_alone(drafting, request) == run_alone(plain, request)
    assert (bool(runs), counts["drafted"]) == (True, 0)


@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_any_arrival_stops_the_draft_model_before_the_model_has_run(tiny_model, counts, monkeypatch, priority):
    core, _ = load_core(small_config(tiny_model, tiny_model))
    core.add(EngineCoreRequest(0, [3, 4, 5], 3, 100, frozenset(), SamplingParams(temperature=0), 0, 0, 0))
    core.step()
    callbacks, checks = Interrupter(None, 0), itertools.count()
    callbacks.has_arrival_better_than = lambda than, left_s: next(checks) > 1 and priority < than
    submits = record_calls(monkeypatch, CpuRunner, "submit")
    assert core.step(callbacks).tokens == []
    assert len(submits) == 1
    assert not any(plan.chunks[0].drafted for plan, *_ in submits)
    assert len(core.step().tokens) > 1


def test_requests_go_on_exactly_after_a_crash_in_a_pass_and_suspects_get_no_drafts(tiny_model, counts, monkeypatch):
    core, _ = load_core(small_config(tiny_model, tiny_model))
    request = related_requests(random.Random(3), 1)[0]
    expected = run_alone(core, request)
    core.add(request)
    samples = [token.sample for _ in range(3) for token in core.step().tokens]
    with monkeypatch.context() as patched:
        patched.setattr(CpuRunner, "collect", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            core.step()
    assert list(core._runner.heartbeat.at_work) == [request.request_id]
    core.reset()
    token_ids = request.token_ids + [each.token_id for each in samples]
    core.add(msgspec.structs.replace(request, token_ids=token_ids, past=Past(suspect_until=len(token_ids) + 3)))
    steps = [core.step().tokens for _ in range(40)]
    assert samples + [token.sample for tokens in steps for token in tokens] == expected
    assert [len(tokens) for tokens in steps[:3]] == [1, 1, 1] != [len(tokens) for tokens in steps[3:6]]


def test_draft_s_kv_counts_toward_the_cache_s_bytes_and_its_weights_are_rounded_as_asked(tiny_model):
    _, plain = load_core(config := small_config(tiny_model))
    _, drafting = load_core(replace(config, speculative_config={"model": Path(tiny_model), "quantization": "int4"}))
    assert (drafting.blocks, drafting.cache_bytes) == (plain.blocks // 2, plain.cache_bytes)
    assert any(line.startswith("Draft model") and "int4" in line for _, line in drafting.log)


def test_embedder_is_refused_as_a_draft(tiny_model, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    edit_json(draft / "config.json", architectures=["LlamaModel"])
    with pytest.raises(StartupError, match=r"draft model.* generates text, and this one is a LlamaModel"):
        load_core(small_config(tiny_model, draft))


def test_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    sentencepiece_tokenizer().save_pretrained(draft)
    with pytest.raises(
        StartupError, match=r"draft model .* vocabulary .* its token 2 is '<0x00>', and the model's is '!'"
    ):
        load_core(small_config(tiny_model, draft))
    (draft / "tokenizer.json").unlink()
    edit_json(draft / "config.json", vocab_size=500)
    with pytest.raises(StartupError, match="it has 500 tokens, the model has 420"):
        load_core(small_config(tiny_model, draft))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "/nowhere"}, "'/nowhere' is not a folder"),
        ({"revision": "v2"}, "--revision is for models on the hub"),
        ({"quantization": "awq"}, "these weights aren't quantised"),
    ],
)
def test_fault_of_the_draft_model_is_said_to_be_its_own(tiny_model, fields, cause):
    with pytest.raises(StartupError, match=f"^The draft model in --speculative-config can't be used. .*{cause}"):
        load_core(EngineConfig(tiny_model, speculative_config={"model": tiny_model} | fields))


def test_check_of_the_settings_finds_another_vocabulary_and_a_family_without_a_head(tiny_model, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    assert check_settings(small_config(tiny_model, draft)) == Path(tiny_model)
    sentencepiece_tokenizer().save_pretrained(draft)
    with pytest.raises(StartupError, match="Its vocabulary isn't the model's"):
        check_settings(small_config(tiny_model, draft))
    with pytest.raises(StartupError, match=r"mtp .* not 'llama'"):
        check_settings(EngineConfig(tiny_model, speculative_config={"method": "mtp"}))


def test_gguf_can_draft_and_its_vocabulary_is_checked(tiny_model, counts):
    gguf = Path(__file__).parents[2] / "fixtures" / "gguf" / "qwen35.gguf"
    core, _ = load_core(small_config(gguf, gguf))
    run_alone(core, EngineCoreRequest(0, [3, 4, 5], 3, 30, frozenset(), SamplingParams(temperature=0), 0, 0, 0))
    assert counts["accepted"] == counts["drafted"] > 0
    with pytest.raises(StartupError, match="Its vocabulary isn't the model's"):
        load_core(small_config(tiny_model, gguf))


def test_lengths_of_n_grams_reach_the_scheduler(tiny_model):
    fields = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 6}
    limits = load_core(EngineConfig(tiny_model, speculative_config=fields))[1].limits
    assert (limits.draft_tokens, limits.ngrams, limits.draft_model) == (3, (6, 3, 1), None)
