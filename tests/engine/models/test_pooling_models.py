"""Encoders, and decoders that pool, against transformers."""

import itertools
import random
from ctypes import c_int64

import pytest
import torch
from checkpoints import FAMILIES, VOCAB_SIZE, edit_json, load_in_float32, save_tiny_family, tiny_config
from pooling_checkpoints import (
    MODE_SWITCHES,
    edit_tensors,
    encoder_config,
    pool,
    save_qwen3_embedder,
    save_random,
    save_sentence_modules,
)
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining, AutoModelForSequenceClassification

from headway import StartupError
from headway.engine.models.config_files import spec_from
from headway.engine.models.encoders.builder import NONLINEARITIES
from headway.engine.models.encoders.registry import ENCODER_FAMILIES
from headway.engine.models.loader import load_pooling_model
from headway.engine.models.pooler import Pooler
from headway.engine.runner.batches import integers, make_batch
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.kv_cache import KVCache
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.rounding import ROUNDINGS
from headway.engine.weights.sources import open_tensors
from headway.engine.weights.tensors import RandomTensors
from headway.scheduling.plan import Chunk
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import default_build
from headway_kernels.reference import ReferenceBackend

PADDING = 1  # of RoBERTa and MPNet, whose positions pass over it
LONG = random.Random(0).choices(range(2, VOCAB_SIZE), k=150)  # it reaches beyond MPNet's last bucket
INPUTS = [LONG[:7], [0, 9, PADDING, PADDING, 8, 2], LONG, [5], LONG[30:63]]
SETTINGS = {"xlm-roberta": {"type_vocab_size": 1, "layer_norm_eps": 0.01}}
TANH = {"in_features": 72, "out_features": 21, "bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
PLAIN = {"in_features": 21, "out_features": 9, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}


@pytest.fixture(scope="module")
def kernels():
    return CpuBackend(default_build(torch.float32), threads=1)


@pytest.fixture(scope="module", params=ENCODER_FAMILIES)
def classifier(request, tmp_path_factory):
    """Its folder, and transformers' model."""
    config = encoder_config(request.param, num_labels=1, **SETTINGS.get(request.param, {}))
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_random(folder, config, AutoModelForSequenceClassification)


def load(folder, backend=None, dtype=torch.float32, rounding=None, *, exact=False, source=None, **flags):
    """A function from inputs to their rows of results."""
    spec, backend = spec_from(folder / "config.json", **flags), backend or ReferenceBackend(1, torch.float32)
    weights = WeightLoader(source or open_tensors(folder), dtype, backend, rounding, dequantizes=exact)
    model, pooler = load_pooling_model(spec, weights, max_length=160)

    def encode(inputs, second_segment=999):
        positions = integers([position for each in inputs for position in range(len(each))]).to(backend.device)
        starts = integers([0, *itertools.accumulate(map(len, inputs))]).to(backend.device)
        token_ids = integers([*itertools.chain(*inputs)]).to(backend.device)
        hidden = model.embed(token_ids, positions, (positions >= second_segment).long())
        model.run(hidden, starts, c_int64(0), model.depth, lambda: None)
        return pooler.forward(hidden, starts).cpu()

    def decode(token_ids):
        cache = KVCache(backend, plan_layout(spec.caches, backend.kv_bytes_per_slot, 16, 16), blocks=16)
        other_tables = tuple((block,) for block in range(1, cache.costs.tables))
        chunk = Chunk(0, 0, tuple(token_ids), (0,), samples=False, other_tables=other_tables)
        batch = make_batch([chunk], cache.block_size, cache.costs.state_blocks)
        return pooler.forward(model.forward(integers(token_ids), batch, cache.layers), integers([0, len(token_ids)]))[0]

    return encode if spec.family.is_encoder else decode


@torch.no_grad()
def pooled_by(model, method, inputs=INPUTS):
    return torch.stack([pool(model(torch.tensor([each])).last_hidden_state[0], method) for each in inputs])


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_embeddings_match_transformers(classifier, kernels):
    folder, model = classifier
    flags, expected = (
        {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}},
        pooled_by(model.base_model, "mean"),
    )
    assert_close(load(folder, **flags)(INPUTS), expected)
    exact, quick = (load(folder, kernels, exact=each, **flags)(INPUTS) for each in (True, False))
    assert_close(exact, expected)
    assert_close(quick, expected, 5e-3)
    assert not torch.equal(quick, exact)


@torch.no_grad()
def test_scores_of_pairs_match_transformers(classifier, kernels):
    folder, model = classifier

    def score(token_ids):
        segments = (torch.arange(len(token_ids)) >= 4).long()[None]
        has_segments = getattr(model.config, "type_vocab_size", 0) > 1
        return model(torch.tensor([token_ids]), **{"token_type_ids": segments} if has_segments else {}).logits[0]

    assert_close(load(folder, kernels, exact=True)(INPUTS, second_segment=4), torch.stack(list(map(score, INPUTS))))


@pytest.mark.parametrize("rounding", [None, "int8"])
def test_score_has_the_same_bits_alone_and_in_a_batch(classifier, kernels, rounding):
    encode = load(classifier[0], kernels, rounding=ROUNDINGS.get(rounding))
    assert torch.equal(encode(INPUTS), torch.cat([encode([each]) for each in INPUTS]))


@pytest.mark.parametrize("method", MODE_SWITCHES)
def test_each_method_pools_an_input_as_if_it_were_alone(method):
    parts = torch.randn(300, 75, generator=torch.manual_seed(0)).split([1, 17, 200, 2, 80])
    together = Pooler(method).forward(torch.cat(parts), integers([0, *itertools.accumulate(map(len, parts))]))
    assert_close(together, torch.stack([pool(each, method) for each in parts]), 1e-5)
    assert torch.equal(together, torch.cat([Pooler(method).forward(each, integers([0, len(each)])) for each in parts]))


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, "int8"), (torch.bfloat16, None), (torch.float16, None)]
)
def test_coarser_weights_stay_near_the_originals(classifier, kernels, dtype, rounding):
    folder, model = classifier
    vectors = load(folder, kernels, dtype, ROUNDINGS.get(rounding), convert="embed")(INPUTS)
    assert torch.cosine_similarity(vectors, pooled_by(model.base_model, "cls")).min() > 0.995


def test_dummy_weights_run(classifier, kernels):
    spec = spec_from(classifier[0] / "config.json")
    scores = load(classifier[0], kernels, spec.dtype, source=RandomTensors(spec.dtype, spec.matrix_weights))(INPUTS)
    assert scores.isfinite().all()
    assert len(scores.unique()) == len(INPUTS)


def test_spec_has_the_layers_and_the_positions_that_the_model_really_has(classifier):
    folder, model = classifier
    spec = spec_from(folder / "config.json")
    assert (spec.layers, spec.caches) == (2, ())
    longest = [[5] * spec.max_positions]
    assert_close(load(folder, convert="embed")(longest), pooled_by(model.base_model, "cls", longest))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.tensor([[5] * (spec.max_positions + 1)]))


@pytest.mark.parametrize("activation", NONLINEARITIES)
def test_each_activation_matches_transformers(tmp_path, activation):
    model = save_random(tmp_path, encoder_config(hidden_act=activation, num_hidden_layers=1))
    assert_close(load(tmp_path)(INPUTS[:1]), pooled_by(model, "cls", INPUTS[:1]), 2e-5)


@pytest.mark.parametrize(
    ("family", "auto_class"),
    [("bert", AutoModelForPreTraining), ("roberta", AutoModelForMaskedLM), ("mpnet", AutoModelForMaskedLM)],
)
def test_heads_from_pretraining_and_old_names_are_understood(tmp_path, family, auto_class):
    def make_old(tensors):
        renamed = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name for name in tensors
        }
        stored_positions = {f"{family}.embeddings.position_ids": torch.arange(512)[None]}
        return {new: tensors[name] for new, name in renamed.items()} | stored_positions

    model = save_random(tmp_path, encoder_config(family), auto_class)
    edit_tensors(tmp_path, make_old)
    assert_close(load(tmp_path)(INPUTS), pooled_by(model.base_model, "cls"))


def test_tensors_that_the_config_does_not_explain_are_refused(tmp_path):
    save_random(tmp_path, encoder_config())
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(StartupError, match=r"doesn't explain: 'encoder\.layer\.1\."):
        load(tmp_path)


@pytest.fixture(scope="module")
def with_dense(tmp_path_factory):
    """An embedder with two Dense modules, and what it should give."""
    folder = tmp_path_factory.mktemp("dense")
    model = save_random(folder, encoder_config())
    save_sentence_modules(folder, "mean", dense=[TANH, PLAIN])
    first, second = (load_file(folder / f"{number}_Dense/model.safetensors") for number in (2, 3))
    inner = torch.tanh(pooled_by(model, "mean") @ first["linear.weight"].T + first["linear.bias"])
    return folder, inner @ second["linear.weight"].T


def test_dense_modules_follow_the_pooling_with_the_same_bits_in_any_batch(with_dense, kernels):
    folder, expected = with_dense
    encode = load(folder, kernels)
    assert_close(encode(INPUTS), expected, 2e-3)
    assert torch.equal(encode(INPUTS), torch.cat([encode([each]) for each in INPUTS]))
    assert load(folder, source=RandomTensors(torch.float32, 0))(INPUTS).shape == expected.shape


def test_cuda_back_end_embeds_and_scores(with_dense, tmp_path, gpu, gpu_dtype):
    from headway_kernels.cuda.backend import CudaBackend

    cuda = CudaBackend(gpu, dtype := getattr(torch, gpu_dtype))
    tolerance = 0.02 if dtype == torch.float16 else 0.2
    folder, expected = with_dense
    assert_close(load(folder, cuda, dtype)(INPUTS[:2]), expected[:2], tolerance)
    model = save_random(tmp_path, encoder_config("mpnet", num_labels=1), AutoModelForSequenceClassification)
    scores = torch.cat([model(torch.tensor([each])).logits.detach() for each in INPUTS[:2]])
    assert_close(load(tmp_path, cuda, dtype)(INPUTS[:2]), scores, tolerance)
    assert_close(load(tmp_path, cuda, dtype, ROUNDINGS["int8"])(INPUTS[:2]), scores, 0.2)


def test_pickled_dense_module_needs_the_flag_that_a_pickled_model_needs(tmp_path):
    def pickle(folder):
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")

    save_random(tmp_path, encoder_config())
    save_sentence_modules(tmp_path, dense=[TANH, PLAIN])
    expected = load(tmp_path)(INPUTS)
    pickle(tmp_path)
    pickle(tmp_path / "2_Dense")
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"2_Dense.*--load-format pt"):
        load(tmp_path)
    assert torch.equal(load(tmp_path, source=open_tensors(tmp_path, pickled=True))(INPUTS), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_embedder_that_is_named_like_a_generating_model_needs_no_head(tmp_path, tied):
    save_qwen3_embedder(tmp_path, tie_word_embeddings=tied)
    assert_close(load(tmp_path)(LONG[:9]), pooled_by(AutoModel.from_pretrained(tmp_path), "last", [LONG[:9]])[0])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_bare_decoder_embeds_and_one_with_a_score_head_scores(tmp_path, family):
    bare = save_random(tmp_path / "bare", tiny_config(family))
    assert_close(load(tmp_path / "bare")(LONG[:9]), pooled_by(bare, "last", [LONG[:9]])[0])
    scoring = save_random(tmp_path, tiny_config(family, num_labels=1), AutoModelForSequenceClassification)
    assert_close(load(tmp_path)(LONG[:9]), scoring(torch.tensor([LONG[:9]])).logits[0].detach())


@pytest.mark.parametrize("family", FAMILIES)
def test_any_generating_model_can_be_converted(tmp_path, family):
    save_tiny_family(tmp_path, family)
    with torch.no_grad():
        hidden = load_in_float32(tmp_path)(torch.tensor([LONG[:9]]), output_hidden_states=True).hidden_states[-1][0]
    decode = load(tmp_path, convert="embed", pooler_config={"pooling_type": "MEAN"})
    assert_close(decode(LONG[:9]), hidden.mean(0), 1e-3)
