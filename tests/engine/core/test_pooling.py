"""Pooling models in the core: an input's values have the same bits however it is scheduled."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import transformers
from checkpoints import EOS, tiny_config
from pooling_checkpoints import (
    expected_embeddings,
    expected_logits,
    save_bert_embedder,
    save_qwen3_embedder,
    save_random,
)
from traffic import Interrupter, record_calls

from headway import EngineConfig, LLMEngine, PoolingParams, SamplingParams
from headway.engine.core.startup import encoder_builder
from headway.engine.core.startup.loading import load_core
from headway.engine.models.encoders.encoder import Encoder
from headway.engine.process.messages import EngineCoreRequest, Past
from headway.errors import StartupError
from headway_kernels.cpu import backend

MODELS = {
    "encoder": (save_bert_embedder, "mean"),
    "decoder": (save_qwen3_embedder, "last"),
    "decoder, whole": (save_qwen3_embedder, "mean"),
}
SIZES = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 48, "num_threads": 1}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    save, method = MODELS[request.param]
    save(folder := tmp_path_factory.mktemp("pooling"), method)
    # So a step gives way within any layer, and has several groups.
    with patch.object(backend, "CHECK_EVERY_S", 0), patch.object(encoder_builder, "CPU_GROUP_TOKENS", 12):
        yield str(folder), method, load_core(EngineConfig(folder, **SIZES))[0]


def input_of(number, token_ids, priority=0, **more):
    lengths = len(token_ids), len(token_ids) + 1
    return EngineCoreRequest(number, token_ids, *lengths, frozenset(), SamplingParams(), 0, priority, number, **more)


def run(core, requests, rng=None):
    values, waiting = {}, list(requests)
    while waiting or core.has_work:
        while waiting and (not rng or rng.random() < 0.6):
            core.add(waiting.pop(0))
        report = core.step(rng and Interrupter(rng, 0.03))
        assert not report.tokens
        values |= {each.request_id: each.values for each in report.pooled}
    assert report.load.kv_usage == 0
    return values


def test_values_are_those_of_transformers(model):
    folder, method, core = model
    texts = ["the quick brown fox jumps over the lazy dog", "a"]
    token_ids = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    values = run(core, map(input_of, range(2), token_ids))
    actual = [np.frombuffer(values[number], np.float32) for number in range(2)]
    np.testing.assert_allclose(actual, expected_embeddings(folder, texts, method, normalizes=False), atol=0.02)


def test_crowded_inputs_get_the_bits_of_lone_ones(model):
    core, rng = model[2], random.Random(0)
    common = rng.choices(range(5, 60), k=64)
    inputs = [common[: rng.randint(0, 40)] + rng.choices(range(5, 60), k=rng.randint(1, 24)) for _ in range(40)]
    expected = {number: run(core, [input_of(0, each)])[0] for number, each in enumerate([*inputs, common])}
    requests = [
        input_of(number, each, rng.randint(0, 2), cache_scope=b"", past=Past(suspect_until=99 * (number % 9 == 8)))
        for number, each in enumerate([*inputs, common])
    ]
    assert run(core, requests, rng) == expected


def test_longest_whole_input_fits_a_small_cache_with_windows(tmp_path):
    save_qwen3_embedder(tmp_path, "mean", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    core, info = load_core(EngineConfig(tmp_path, kv_cache_memory_bytes=60_000, num_threads=1))
    core.add(input_of(0, [7] * info.max_model_len))
    assert core.step().pooled


def test_encoder_goes_on_from_the_layer_at_which_it_gave_way(tmp_path, monkeypatch):
    save_bert_embedder(tmp_path, num_hidden_layers=4)
    core = load_core(EngineConfig(tmp_path, **SIZES))[0]
    expected, run_layers, layers_run = run(core, [input_of(0, [7] * 20)]), Encoder.run, []

    def layer_by_layer(self, hidden, row_starts, passed, end, check):
        while passed.value < end:
            check()
            run_layers(self, hidden, row_starts, passed, passed.value + 1, lambda: None)
            layers_run.append(passed.value)

    class AfterTwoLayers(Interrupter):
        def has_arrival_better_than(self, priority, left_s):
            return len(layers_run) == 2

    monkeypatch.setattr(Encoder, "run", layer_by_layer)
    embedded = record_calls(monkeypatch, Encoder, "embed")
    core.add(input_of(0, [7] * 20))
    assert not core.step(AfterTwoLayers(None, 0)).pooled
    assert (run(core, []), layers_run, len(embedded)) == (expected, [1, 2, 3, 4], 1)


@pytest.mark.parametrize("setting", [{"tensor_parallel_size": 2}, {"enable_lora": True}, {"speculative_ngram": 3}])
def test_settings_for_generation_are_refused(tmp_path, setting):
    save_bert_embedder(tmp_path)
    with pytest.raises(StartupError, match="A model that embeds or scores can't be served with"):
        load_core(EngineConfig(tmp_path, **setting))


def test_decoder_scores_the_last_token_that_is_not_padding_as_transformers_does(tmp_path):
    save_qwen3_embedder(tmp_path)  # for its tokenizer, which ends a pair with the EOS
    (tmp_path / "modules.json").unlink()
    config = tiny_config("qwen3", num_labels=1, pad_token_id=EOS)
    save_random(tmp_path, config, transformers.AutoModelForSequenceClassification)
    (output,) = LLMEngine(EngineConfig(tmp_path, **SIZES)).score("fox", "dog", PoolingParams(use_activation=False))
    assert output.score == pytest.approx(expected_logits(tmp_path, [("fox", "dog")]).item(), abs=0.01)


def test_guess_at_an_encoders_pooling_is_logged(tmp_path):
    save_bert_embedder(tmp_path)
    assert not any("modules.json" in line for _, line in load_core(EngineConfig(tmp_path, **SIZES))[1].log)
    (tmp_path / "modules.json").unlink()
    assert any("modules.json" in line for _, line in load_core(EngineConfig(tmp_path, **SIZES))[1].log)
