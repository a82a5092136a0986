"""The logprobs of a prompt's own tokens."""

import dataclasses
import random

import msgspec
import pytest
import torch
from checkpoints import VOCAB_SIZE, load_in_float32
from traffic import TINY_TOKEN_BYTES, random_requests, record_calls

from headway import EngineConfig, LLMEngine, SamplingParams
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.models.layers.decoder import Decoder
from headway.engine.runner.base import ROWS_AT_ONCE
from headway_kernels.cpu.backend import CpuBackend


def test_scores_match_transformers_after_a_cache_hit_and_take_few_rows_at_once(tiny_model, monkeypatch):
    engine, prompt = LLMEngine(EngineConfig(tiny_model)), random.Random(0).choices(range(VOCAB_SIZE), k=300)
    assert [engine.generate([prompt], SamplingParams(max_tokens=1))[0].cached_tokens for _ in range(2)] == [0, 288]
    calls = record_calls(monkeypatch, Decoder, "logits")
    first, second = engine.generate([prompt], SamplingParams(n=2, max_tokens=0, prompt_logprobs=2))
    assert max(len(rows) for _, rows in calls) == ROWS_AT_ONCE
    assert (first.text, first.token_ids, first.completion_tokens, first.finish_reason) == ("", (), 0, "length")
    assert first.prompt_logprobs == second.prompt_logprobs
    assert [token.token_id for token in first.prompt_logprobs] == prompt[1:]
    with torch.no_grad():
        expected = load_in_float32(tiny_model)(torch.tensor([prompt[:-1]])).logits[0].log_softmax(-1)
    for row, token in zip(expected, first.prompt_logprobs, strict=True):
        assert token.logprob == pytest.approx(row[token.token_id].item(), abs=0.01)
        assert [top.logprob for top in token.top] == pytest.approx(row.topk(2).values.tolist(), abs=0.01)
        assert (row > token.logprob + 0.01).sum() < token.rank <= (row > token.logprob - 0.01).sum()


def test_offsets_point_into_the_prompt_as_it_was_sent(tiny_model):
    engine, text = LLMEngine(EngineConfig(tiny_model)), "the dog</s> hello"
    (output,) = engine.generate([text], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert output.prompt_text == text
    assert all(text.startswith(token.token_bytes.decode(), token.text_offset) for token in output.prompt_logprobs)
    assert b"".join(token.token_bytes for token in output.prompt_logprobs) == text.encode()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_prompts_that_lose_their_kv_midway_get_the_scores_of_a_lone_run(tiny_model, monkeypatch, device):
    monkeypatch.setattr(devices, "open_backend", lambda *_: CpuBackend("portable", threads=1))
    tight = {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": 96 * TINY_TOKEN_BYTES, "swap_space": 0}
    core, _ = load_core(EngineConfig(tiny_model, device=device, **tight), overlap=True)

    def scores_of(requests):
        to_add, scores = list(requests), {request.request_id: () for request in requests}
        while to_add or core.has_work:
            if to_add:
                core.add(to_add.pop(0))
            for token in core.step().tokens + core.step().tokens:
                scores[token.request_id] += token.prompt_scores
        return scores

    requests = [
        msgspec.structs.replace(each, params=dataclasses.replace(each.params, prompt_logprobs=each.request_id % 3))
        for each in random_requests(random.Random(0), 12)
    ]
    crowded = scores_of(requests)
    assert core.scheduler.load.preemptions >= 5
    for request in requests:
        assert [score.token_id for score in crowded[request.request_id]] == request.token_ids[1:]
        assert crowded[request.request_id] == scores_of([request])[request.request_id]
