"""Requests with images through a whole core, towers included: transformers' answers, under any schedule."""

import dataclasses
import math
import random
import shutil

import pytest
import torch
from image_prompts import VisionCase, vision_case
from in_process import load_untimed_core
from msgspec.structs import replace
from random_adapters import adapt
from safetensors.torch import load_file, save_file
from traffic import record_calls, run_alone, run_crowded, watch_draft_model
from vision_checkpoints import VISION_FAMILIES, transformers_logprobs

from headway import EngineConfig, SamplingParams
from headway.engine.core.image_encoder import ImageEncoder
from headway.engine.core.startup import devices, vision_builder
from headway.engine.core.startup.loading import load_core
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights.peft import read_adapter
from headway.scheduling.scheduler import Scheduler
from headway_kernels.cpu import backend as cpu_backend
from headway_kernels.cpu.backend import CpuBackend

GREEDY = SamplingParams(temperature=0, logprobs=3)
REPETITIVE = dataclasses.replace(GREEDY, logit_bias={40: 30, 41: 29})  # so that drafts are often right
SMALL = {"dtype": "float32", "num_threads": 1, "max_model_len": 400}


@pytest.fixture(autouse=True)
def _whole_encodings(monkeypatch):
    """Else the clock would decide how many steps an image takes. The towers' tests cover their pieces."""
    run = ImageEncoder.run

    def whole(encoder, encoding, file, must_stop):
        return run(encoder, dataclasses.replace(encoding, seconds=math.inf), file, lambda: False)

    monkeypatch.setattr(ImageEncoder, "run", whole)
    monkeypatch.setattr(vision_builder, "LONGEST_RUN", 70)


def request_for(prompt, params=GREEDY, length=None, answer=10):
    token_ids = prompt.token_ids[:length]
    lengths = len(token_ids), len(token_ids) + answer
    return EngineCoreRequest(0, token_ids, *lengths, frozenset(), params, 0, 0, 0, images=prompt.images)


def crowd_of(case, answer=10):
    """Each is more urgent than the one before. The last ones end with an image, and so hit the cache within it."""
    one = case.prompts["one"]
    requests = [request_for(each, REPETITIVE, answer=answer) for each in case.prompts.values()]
    requests += map(request_for, case.prompts.values())
    requests.insert(2, request_for(one._replace(images=())))  # its text spells placeholders
    requests += [request_for(one, REPETITIVE, length=one.spans[0].end)] * 3
    return [replace(each, request_id=n, priority=-n, arrival_s=n, cache_scope=b"a") for n, each in enumerate(requests)]


def assert_matches_transformers(case, prompt, samples):
    expected = transformers_logprobs(case.oracle, prompt.inputs, [sample.token_id for sample in samples])
    for logprobs, sample in zip(expected, samples, strict=True):
        assert logprobs.max() - logprobs[sample.token_id] < 0.01
        assert all(abs(logprobs[token_id] - logprob) < 0.01 for token_id, logprob in sample.top_logprobs)


def assert_crowd_gets_lone_answers(plain, info, folder, requests, monkeypatch, *, overlap=None, **settings):
    """Returns how often each kind of thing happened."""
    expected = {request.request_id: run_alone(plain, request) for request in requests}
    counts, longest = watch_draft_model(monkeypatch), max(request.max_length for request in requests)
    monkeypatch.setattr(cpu_backend, "CHECK_EVERY_S", 0)  # so a step gives way within any layer
    blocks = info.limits.cache.least_blocks(longest, 16) + 3 * info.limits.cache.state_blocks + 3
    sizes = {"max_num_batched_tokens": 20, "kv_cache_memory_bytes": blocks * info.cache_bytes // info.blocks}
    config = EngineConfig(folder, **SMALL | sizes | {"max_model_len": longest} | settings)
    crowded, _ = load_core(config, overlap=overlap)
    plans, abandoned = record_calls(monkeypatch, KVCache, "transfer"), record_calls(monkeypatch, Scheduler, "abandon")
    samples, _, load = run_crowded(crowded, requests, random.Random(5), abort_rate=0, interrupt_rate=0.01)
    assert (samples, load.kv_usage) == (expected, 0)
    counts.update(preempted=load.preemptions, abandoned=len(abandoned))
    first_chunks = {chunk.sequence_id: chunk for (plan,) in reversed(plans) for chunk in plan.chunks}.values()
    counts["hits within an image"] = sum(each.start < c.start < each.end for c in first_chunks for each in c.images)
    counts["recomputed"] = sum(chunk.recomputed for (plan,) in plans for chunk in plan.chunks if chunk.images)
    return counts


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_answers_are_transformers_and_have_the_same_bits_in_a_crowd(monkeypatch, family):
    case = vision_case(family)
    plain, info = load_untimed_core(EngineConfig(case.folder, enable_prefix_caching=False, **SMALL))
    for prompt in case.prompts["one"], case.prompts["several"]:
        assert_matches_transformers(case, prompt, run_alone(plain, request_for(prompt)))
    counts = assert_crowd_gets_lone_answers(plain, info, case.folder, crowd_of(case), monkeypatch, speculative_ngram=4)
    kinds = "preempted", "recomputed", "abandoned", "accepted", "hits within an image"
    assert [kind for kind in kinds if not counts[kind]] == []


def with_mtp_head(case, folder):
    """Its block is the model's layer with attention."""
    tensors = load_file(file := shutil.copytree(case.folder, folder) / "model.safetensors")
    own, norm = "model.language_model.layers.1.", tensors["model.language_model.norm.weight"]
    head = {name.replace(own, "mtp.layers.0."): each for name, each in tensors.items() if name.startswith(own)}
    head |= {f"mtp.{name}.weight": norm for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head["mtp.fc.weight"] = torch.eye(72, 144, dtype=torch.bfloat16)
    save_file(tensors | {name: each.clone() for name, each in head.items()}, file)
    return folder


@pytest.mark.parametrize(("family", "method"), [("qwen3_5", "mtp"), ("gemma4", "model")])
def test_drafts_of_a_model_that_sees_no_images_change_no_bit(monkeypatch, tmp_path, family, method):
    case = vision_case(family)
    folder = with_mtp_head(case, tmp_path / "model") if method == "mtp" else case.folder
    speculation = {"num_speculative_tokens": 3} | ({"method": "mtp"} if method == "mtp" else {"model": case.folder})
    plain, info = load_untimed_core(EngineConfig(case.folder, **SMALL))
    settings = {"speculative_config": speculation, "kv_cache_memory_bytes": 2**20}
    counts = assert_crowd_gets_lone_answers(plain, info, folder, crowd_of(case, answer=50)[:3], monkeypatch, **settings)
    assert counts["accepted"] > 0


def test_overlapped_steps_in_graphs_and_with_swap_change_no_bit(monkeypatch):
    """The GPU's runner, on the CPU kernels."""
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    case, on_gpu = vision_case("qwen3_vl"), {"device": "cuda", "max_num_seqs": 4}
    config = EngineConfig(case.folder, **SMALL | on_gpu, enforce_eager=True, swap_space=0)
    plain, info = load_untimed_core(config, overlap=False)
    settings = on_gpu | {"gpu_preview": "pieces", "swap_space": 0.002, "speculative_ngram": 3}
    counts = assert_crowd_gets_lone_answers(
        plain, info, case.folder, crowd_of(case), monkeypatch, overlap=True, **settings
    )
    assert min(counts["preempted"], counts["accepted"]) > 0


def test_adapter_changes_the_placeholders_rows_too(tmp_path):
    case = VisionCase("idefics3")  # its oracle gets the adapter
    adapt(case.oracle, tmp_path / "adapter", ("self_attn.o_proj", "mlp.down_proj"))
    core, info = load_untimed_core(EngineConfig(case.folder, enable_lora=True, max_num_batched_tokens=20, **SMALL))
    core.set_lora((weights := read_adapter(tmp_path / "adapter", info.lora_targets, 16)).id, weights)
    prompt = case.prompts["several"]
    assert_matches_transformers(case, prompt, run_alone(core, replace(request_for(prompt), lora_id=weights.id)))
