"""Vision towers against transformers' `get_image_features`, and the pieces in which they work."""

import itertools
import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json
from tiny_quantized import edit_tensors
from vision_checkpoints import (
    VISION_FAMILIES,
    chat,
    drawn_image,
    load_vision_model,
    save_vision_model,
    transformers_inputs,
    transformers_processor,
)

from headway.engine.models.config_files import spec_from
from headway.engine.models.vision import loader
from headway.engine.models.vision.loader import has_tower, load_tower, tower_weights
from headway.engine.models.vision.pace import GPU_PACE, Pace, choose_pace
from headway.engine.weights.loader import WeightLoader
from headway.engine.weights.rounding import ROUNDINGS
from headway.engine.weights.sources import open_tensors
from headway.engine.weights.tensors import RandomTensors
from headway.errors import StartupError
from headway_kernels.cpu.backend import CpuBackend
from headway_kernels.cpu.builds import usable_builds
from headway_kernels.reference import ReferenceBackend

SIZES = [(64, 48), (21, 90), (9, 9)]
KINDS = ["idefics3", "gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_vl"]  # one for each tower
PIXELS = ("pixel_values", "pixel_attention_mask", "image_position_ids", "image_sizes", "image_grid_thw")
TINY_PACE = Pace(rows=7, weights=3100)  # which cuts even a tiny tower's rows, matrices and attention


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: Path(save_vision_model(tmp_path_factory.mktemp(family), family)))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda family: Path(shutil.copytree(saved(family), tmp_path / family))


@pytest.fixture(scope="module")
def cpu():
    return CpuBackend(usable_builds()[0], threads=2)


def open_tower(folder, backend, dtype=torch.float32, rounding=None):
    spec, source = spec_from(folder / "config.json"), open_tensors(folder)
    assert has_tower(spec, source)
    return load_tower(spec, WeightLoader(source, dtype, backend, rounding))


processor_of, model_of = cache(transformers_processor), cache(load_vision_model)


def pixels_of(folder, size=SIZES[0], seed=0, processor=None):
    inputs = transformers_inputs(processor or processor_of(folder), chat(drawn_image(seed, size)))
    return {name: inputs[name].numpy() for name in PIXELS if name in inputs}


@torch.no_grad()
def expected_features(folder, pixels):
    def rows(features):
        return features.flatten(0, -2) if isinstance(features, torch.Tensor) else torch.cat(list(map(rows, features)))

    output = model_of(folder).model.get_image_features(**{name: torch.tensor(each) for name, each in pixels.items()})
    return torch.cat(list(map(rows, [output.pooler_output, *output.get("deepstack_features", ())])), dim=1)


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def assert_matches(tower, folder, pixels, tolerance=2e-5):
    actual, expected = finish(tower.encode(pixels)).float().cpu(), expected_features(folder, pixels)
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() <= tolerance


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_features_match_transformers(family, saved, cpu):
    folder = saved(family)
    towers = [open_tower(folder, each) for each in (cpu, ReferenceBackend(1))]
    for tower, size in itertools.product(towers, SIZES):
        assert_matches(tower, folder, pixels_of(folder, size))
    assert_matches(open_tower(folder, cpu, torch.bfloat16), folder, pixels_of(folder), tolerance=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "image_settings"),
    [
        (
            "idefics3",
            {"vision": {"image_size": 38}, "outer": {"scale_factor": 3}},
            {"max_image_size": {"longest_edge": 38}},
        ),
        ("idefics3", {}, {"max_image_size": {"longest_edge": 16}}),
        ("gemma3", {"vision": {"vision_use_head": True}}, {}),
        ("gemma4", {"vision": {"use_clipped_linears": False, "standardize": False, "head_dim": 16}}, {}),
        ("mistral3", {"vision": {"hidden_act": "gelu"}, "outer": {"multimodal_projector_bias": True}}, {}),
        ("qwen3_vl", {"vision": {"deepstack_visual_indexes": [2], "spatial_merge_size": 3}}, {"merge_size": 3}),
    ],
)
def test_variants_match_transformers(family, changes, image_settings, cpu, tmp_path):
    save_vision_model(tmp_path, family, **changes)
    pixels = pixels_of(tmp_path, processor=transformers_processor(tmp_path, **image_settings))
    assert_matches(open_tower(tmp_path, cpu), tmp_path, pixels)


@pytest.mark.parametrize("family", KINDS)
def test_features_match_on_the_gpu(family, saved, gpu, gpu_dtype, monkeypatch):
    from headway_kernels.cuda.backend import CudaBackend

    folder, dtype = saved(family), getattr(torch, gpu_dtype)
    monkeypatch.setattr(loader, "choose_pace", lambda device, threads: GPU_PACE)  # the interpreter's device is the CPU
    tower, pixels = open_tower(folder, CudaBackend(gpu, dtype), dtype), pixels_of(folder, (9, 9))
    if "image_position_ids" in pixels:  # only a corner, since the interpreter is slow
        pixels = {name: each[(pixels["image_position_ids"] < 4).all(axis=2)][None] for name, each in pixels.items()}
    if "pixel_attention_mask" in pixels:
        pixels = {name: each[:, :1] for name, each in pixels.items()}
    assert_matches(tower, folder, pixels, tolerance=20 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("family", KINDS)
def test_bits_depend_neither_on_the_pieces_nor_on_other_images(family, saved, cpu, monkeypatch):
    folder = saved(family)
    pixels, other = pixels_of(folder), pixels_of(folder, SIZES[1], seed=1)
    alone = finish(open_tower(folder, cpu, torch.bfloat16).encode(pixels))

    monkeypatch.setattr(loader, "choose_pace", lambda device, threads: TINY_PACE)
    tower = open_tower(folder, cpu, torch.bfloat16)

    def among_others():
        work, beside = tower.encode(pixels), tower.encode(other)
        for _ in range(sum(1 for _ in tower.encode(pixels))):
            next(work)
            if next(beside, "ended"):
                beside = tower.encode(other)
        beside.close()
        return finish(work)

    assert torch.equal(among_others(), alone)


class CountingBackend(ReferenceBackend):
    """Counts multiplications, and skips attention's."""

    products = 0

    def linear(self, x, matrix, addend=None):
        self.products += len(x) * matrix.in_features * matrix.out_features
        return super().linear(x, matrix, addend)

    def attend_fully(self, out, qkv, layer, row_starts, only=None):
        self.products += 2 * len(only.rows) * len(only.heads) * len(qkv) * layer.head_size
        out[only.rows.start : only.rows.stop] = 0


def test_no_piece_grows_with_the_image(saved, monkeypatch):
    pace, folder, backend = Pace(rows=128, weights=20_000), saved("qwen3_vl"), CountingBackend(1)
    monkeypatch.setattr(loader, "choose_pace", lambda device, threads: pace)
    processor = transformers_processor(folder, size={"shortest_edge": 16, "longest_edge": 10**6})
    pixels = pixels_of(folder, (160, 160), processor=processor)
    totals = [backend.products for _ in open_tower(folder, backend).encode(pixels)]
    assert totals[-1] == backend.products > 100 * pace.rows * pace.weights
    assert max(after - before for before, after in itertools.pairwise([0, *totals])) <= pace.rows * pace.weights


@pytest.mark.parametrize("patches", [1, 100, 1024, 16_000, 65_536])
def test_runs_of_queries_cover_each_once(patches):
    runs = choose_pace(torch.device("cpu"), threads=2).queries(patches, width=72)
    assert list(itertools.chain(*runs)) == list(range(patches))


@pytest.mark.parametrize(
    ("family", "renamings"),
    [
        ("gemma3", {r"^vision_tower\.": "vision_tower.vision_model."}),  # Google's
        ("gemma3", {r"^(vision_tower|multi_modal)": r"model.\1"}),
        ("gemma4_unified", {r"embed_vision\.": "embed_vision.multimodal_embedder.", "vision_embedder": "embed_vision"}),
        ("qwen3_5", {r"^model\.visual": "visual"}),
        ("qwen3_5", {r"^model\.visual": "model.language_model.visual"}),
    ],
)
def test_other_names_of_tensors(family, renamings, saved, copied, cpu):
    def rename(tensors):
        for pattern, replacement in renamings.items():
            assert any(re.search(pattern, name) for name in tensors)
            tensors = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
        return tensors

    edit_tensors(folder := copied(family), rename)
    assert_matches(open_tower(folder, cpu), saved(family), pixels_of(saved(family)))


@pytest.mark.parametrize(("quantised", "tolerance"), [(r"language_model.*_proj", 2e-5), (r"_proj|_fc\d|qkv", 0.1)])
def test_quantised_checkpoint(quantised, tolerance, saved, copied, cpu, monkeypatch):
    def quantise(tensors):
        for name in [name for name in tensors if re.search(rf"({quantised})\.weight", name)]:
            scale = tensors[name].abs().max().float() / 448
            tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
        return tensors

    edit_tensors(folder := copied("qwen3_vl"), quantise)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    monkeypatch.setattr(loader, "choose_pace", lambda device, threads: TINY_PACE)
    assert open_tensors(folder).format
    assert_matches(open_tower(folder, cpu), saved("qwen3_vl"), pixels_of(saved("qwen3_vl")), tolerance)


def test_rounding_leaves_the_tower_alone(saved, cpu):
    folder = saved("mistral3")
    assert_matches(open_tower(folder, cpu, rounding=ROUNDINGS["int4"]), folder, pixels_of(folder))


@pytest.mark.parametrize("family", KINDS)
def test_dummy_weights_and_their_count(family, saved, cpu):
    folder, source = saved(family), RandomTensors(torch.bfloat16, count=0)
    spec, pixels = spec_from(folder / "config.json"), pixels_of(folder)
    assert has_tower(spec, source)
    features = finish(load_tower(spec, WeightLoader(source, source.dtype, cpu)).encode(pixels))
    assert features.shape == expected_features(folder, pixels).shape
    assert features.isfinite().all()
    stored = model_of(folder).model.state_dict()
    assert tower_weights(spec) == sum(each.numel() for name, each in stored.items() if not re.match("text|lang", name))


def test_checkpoints_without_a_tower(copied, tiny_model):
    def finds_tower(folder):
        return has_tower(spec_from(folder / "config.json"), open_tensors(folder))

    edit_tensors(without_weights := copied("gemma3"), lambda tensors: {n: t for n, t in tensors.items() if "lang" in n})
    edit_json((without_config := copied("gemma4")) / "config.json", vision_config=None)
    assert not any(map(finds_tower, [without_weights, without_config, Path(tiny_model)]))
    assert tower_weights(spec_from(without_config / "config.json")) == 0
    gguf = Path(__file__).parents[2] / "fixtures/gguf/gemma3.gguf"
    assert not has_tower(spec_from(gguf), open_tensors(gguf))


@pytest.mark.parametrize(
    ("family", "vision", "outer", "message"),
    [
        ("idefics3", {"hidden_act": "quick_gelu"}, {}, "activation = 'quick_gelu'"),
        ("idefics3", {"num_hidden_layers": 1}, {}, "doesn't explain: 'model.vision_model.encoder.layers.1"),
        ("idefics3", {"num_hidden_layers": 3}, {}, "lacks the tensor vision_model.encoder.layers.2"),
        ("idefics3", {"num_attention_heads": 5}, {}, "5 heads don't divide"),
        ("gemma3", {}, {"mm_tokens_per_image": 9}, "8 by 8 patches don't merge"),
        ("gemma4", {"num_key_value_heads": 1}, {}, "num_key_value_heads = 1"),
        ("mistral3", {}, {"vision_feature_layer": -2}, "vision_feature_layer = -2"),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 0]}, {}, "deepstack_visual_indexes must rise"),
        ("qwen3_vl", {"num_heads": 8}, {}, "a head size that 4 divides"),
    ],
)
def test_unproven_variants_are_refused(family, vision, outer, message, copied, cpu):
    file = copied(family) / "config.json"
    edit_json(file, vision_config=json.loads(file.read_text())["vision_config"] | vision, **outer)
    with pytest.raises(StartupError, match=message):
        open_tower(file.parent, cpu)


@pytest.mark.parametrize(
    ("family", "image_settings", "message"),
    [
        ("idefics3", {"max_image_size": {"longest_edge": 20}}, "2 by 2, but the image has 5 by 5"),
        ("gemma3", {"size": {"height": 16, "width": 16}}, "only images of 32 by 32"),
        ("gemma4", {"patch_size": 3}, "patches of 12 numbers, not 27"),
        ("gemma4_unified", {"max_soft_tokens": 1120}, "up to 80 patches each way"),
    ],
)
def test_pixels_that_dont_suit_the_model(family, image_settings, message, saved, cpu):
    folder = saved(family)
    pixels = pixels_of(folder, (200, 20), processor=transformers_processor(folder, **image_settings))
    with pytest.raises(ValueError, match=message):
        finish(open_tower(folder, cpu).encode(pixels))
