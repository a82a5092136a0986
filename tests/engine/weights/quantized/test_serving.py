"""Serves the tiny checkpoints that the real tools made."""

import random

import pytest
import torch
from msgspec.structs import replace
from tiny_quantized import CHECKPOINTS, PROMPT, VOCAB_SIZE, copy_checkpoint, read_oracle
from traffic import random_requests, run_alone, run_crowded

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.core.startup.loading import load_core

NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir())
TOLERANCE = 0.04  # for a logprob's mean error. Rounding the activations to 8 bits costs about half of it


def mean_error(folder, **settings):
    engine = LLMEngine(EngineConfig(folder, num_threads=1, **settings))
    (output,) = engine.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    expected, _ = read_oracle(folder.name)
    return (torch.tensor([token.logprob for token in output.prompt_logprobs]) - expected).abs().mean()


@pytest.mark.parametrize("name", NAMES)
def test_logprobs_are_transformers_on_the_dequantised_twin(tmp_path, name):
    folder = copy_checkpoint(name, tmp_path)
    assert mean_error(folder, dtype="float32") < 0.002
    assert mean_error(folder) < TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_any_schedule_gives_the_bits_of_a_lone_run(name):
    rng = random.Random(1)
    requests = [
        replace(each, token_ids=[token % VOCAB_SIZE for token in each.token_ids]) for each in random_requests(rng, 5)
    ]
    roomy, _ = load_core(EngineConfig(CHECKPOINTS / name, num_threads=1))
    crowded, _ = load_core(EngineConfig(CHECKPOINTS / name, num_threads=1, max_num_seqs=2, max_num_batched_tokens=7))
    samples, _, load = run_crowded(crowded, requests, rng, abort_rate=0)
    assert load.preemptions >= 1
    assert samples == {request.request_id: run_alone(roomy, request) for request in requests}


def test_flag_has_to_agree_with_the_checkpoint(tmp_path):
    folder = copy_checkpoint("awq", tmp_path)
    assert mean_error(folder, quantization="awq_marlin") < TOLERANCE
    with pytest.raises(StartupError, match=r"gptq doesn't agree.*int4 in groups of 32 \(AWQ\)"):
        mean_error(folder, quantization="gptq")
