"""Reads checkpoints that the real tools made (see support/make_quantized.py), and altered or damaged copies."""

import json
import math

import pytest
import torch
from checkpoints import edit_json
from safetensors.torch import load_file, save_file
from tiny_quantized import CHECKPOINTS, assert_reads_as, copy_checkpoint, edit_tensors, read_oracle

from headway import StartupError
from headway.engine.models.loader import read_spec
from headway.engine.weights.quantized.gptq import GptqReader
from headway.engine.weights.tensors import CheckpointTensors

NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir())
QUERIES = "model.layers.0.self_attn.q_proj"
W4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": W4}}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def read_queries(folder):
    return CheckpointTensors(folder).read_quantized(f"{QUERIES}.weight", (64, 64))


def with_weights(**changes):
    return COMPRESSED | {"config_groups": {"group_0": W4 | {"weights": W4["weights"] | changes}}}


@pytest.mark.parametrize("name", NAMES)
def test_matrices_are_what_their_maker_dequantises(name):
    assert_reads_as(CHECKPOINTS / name, name)


@pytest.mark.parametrize(
    ("name", "description", "methods"),
    [
        ("ct-fp8-tensor", "FP8 by tensor (compressed-tensors)", {"compressed-tensors", "fp8"}),
        ("ct-w8a8", "int8 by channel (compressed-tensors)", {"compressed-tensors"}),
        ("ct-mxfp4", "MXFP4 (compressed-tensors)", {"compressed-tensors", "mxfp4"}),
        ("fp8-block", "FP8 in blocks of 16x32 (fp8)", {"fp8"}),
        ("gptq", "int4 in groups of 64 (GPTQ)", {"gptq", "gptq_marlin"}),
        ("awq", "int4 in groups of 32 (AWQ)", {"awq", "awq_marlin"}),
        ("modelopt-mixed", "NVFP4, FP8 by channel (ModelOpt)", {"modelopt", "modelopt_fp4", "fp8"}),
    ],
)
def test_format_is_described_and_weights_are_counted(name, description, methods):
    source = CheckpointTensors(CHECKPOINTS / name)
    assert (source.format.description, source.format.methods) == (description, methods)
    assert source.dtype == torch.bfloat16
    vectors = sum(
        each.numel()
        for key, each in load_file(CHECKPOINTS / name / "model.safetensors").items()
        if key in source.unread and each.ndim == 1
    )
    assert source.count == read_spec(CHECKPOINTS / name / "config.json").matrix_weights + vectors


def test_bits_include_scales_and_plain_layers():
    source, quantized = CheckpointTensors(CHECKPOINTS / "ct-mxfp4"), 2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64
    assert source.format.bits * source.count == pytest.approx(4.5 * quantized + 16 * (source.count - quantized))


@pytest.mark.parametrize("name", ["ct-fp8-tensor", "ct-fp8-channel", "ct-w8a8", "gptq", "ct-w4"])
def test_quick_layouts_are_chosen(name):
    matrix = read_queries(CHECKPOINTS / name)
    assert (matrix.offsets, matrix.order) == ((), None)
    assert bool(matrix.scales) == (name == "ct-w4") == (matrix.output_scales is None)


@pytest.mark.parametrize("name", ["gptq-actorder", "ct-w4-actorder"])
def test_checkpoints_in_activation_order_do_have_one(name):
    matrix = CheckpointTensors(CHECKPOINTS / name).read_quantized("model.layers.0.mlp.down_proj.weight", (64, 96))
    assert not torch.equal(matrix.order, torch.arange(96))


@pytest.mark.parametrize("name", ["gptq-dynamic", "modelopt-nvfp4", "modelopt-mixed"])
@pytest.mark.parametrize("kept", ["config.json", "the tool's own file"])
def test_either_file_of_settings_will_do(tmp_path, name, kept):
    folder = copy_checkpoint(name, tmp_path)
    if kept == "config.json":
        next(folder.glob("*quant*.json")).unlink()
    else:
        edit_json(folder / "config.json", quantization_config=None)
    assert_reads_as(folder, name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ct-fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("ct-fp8-channel", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ("ct-fp8-block", {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
        ("awq", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}),
        ("gptq", {"quant_method": "gptq", "bits": 4, "group_size": 64}),
        ("modelopt-fp8", {"quant_algo": "FP8", "quant_library": "modelopt"}),
    ],
)
def test_other_tools_settings_for_the_same_tensors(tmp_path, name, settings):
    folder = copy_checkpoint(name, tmp_path)
    for file in folder.glob("*quant*.json"):
        file.unlink()
    edit_json(folder / "config.json", quantization_config=settings)
    assert_reads_as(folder, name)


@pytest.mark.parametrize("name", ["ct-w4", "ct-w8a8", "ct-fp8-channel"])
def test_old_compressed_tensors_with_idle_zero_points_and_groups(tmp_path, name):
    def add(tensors):
        for key, ((_, inputs), _) in read_oracle(name)[1].items():
            dtype = torch.float8_e4m3fn if "fp8" in name else torch.int8
            tensors[f"{key}_zero_point"] = torch.zeros(tensors[f"{key}_scale"].shape, dtype=dtype)
            tensors[f"{key}_g_idx"] = torch.full([inputs], -1, dtype=torch.int32)
        return tensors

    folder = copy_checkpoint(name, tmp_path)
    edit_tensors(folder, add)
    edit_json(folder / "config.json", quantization_config=None, compression_config=settings_of(folder))
    assert_reads_as(folder, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_ue8m0_scales_in_other_types(tmp_path, dtype):
    def convert(scales):
        return scales.view(dtype) if dtype == torch.uint8 else scales.float()

    folder = copy_checkpoint("fp8-ue8m0", tmp_path)
    edit_tensors(folder, lambda tensors: {k: convert(v) if "scale" in k else v for k, v in tensors.items()})
    assert_reads_as(folder, "fp8-ue8m0")


def test_mxfp4_in_openais_layout_is_what_transformers_dequantises(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (64, 2, 16)).byte(), torch.randint(110, 130, (64, 2)).byte()
    tensors = {
        f"{QUERIES}.weight_blocks": blocks,
        f"{QUERIES}.weight_scales": scales,
        "model.norm.weight": torch.ones(64),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "mxfp4"}}))
    expected = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    assert torch.equal(read_queries(tmp_path).dequantize(), expected)


def test_a_layers_tensors_may_lie_in_different_shards(tmp_path):
    folder = copy_checkpoint("gptq-actorder", tmp_path)
    tensors = sorted(load_file(folder / "model.safetensors").items())
    for number in range(3):
        save_file(dict(tensors[number::3]), folder / f"model-{number}.safetensors")
    (folder / "model.safetensors").unlink()
    assert_reads_as(folder, "gptq-actorder")


def test_pickled_checkpoint(tmp_path):
    folder = copy_checkpoint("gptq-actorder", tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    assert_reads_as(folder, "gptq-actorder", pickled=True)


@pytest.mark.parametrize("value", [0, 1])
def test_only_biases_of_zero_need_no_explanation(tmp_path, value):
    folder, name = copy_checkpoint("gptq", tmp_path), f"{QUERIES}.bias"
    edit_tensors(folder, lambda tensors: tensors | {name: torch.full([64], value).half()})
    source = CheckpointTensors(folder)
    assert (name in source.unread) == bool(value)
    assert source.read(name, (64,), (), torch.float32, torch.device("cpu")).tolist() == [value] * 64


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' aren't supported. These are: awq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"bits": 4}, "no quant_method"),
        ({"quant_method": "awq", "version": "GEMV"}, "version = 'gemv'"),
        ({"quant_method": "awq", "version": "gemm", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits = 8"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3.*These are: 4, 8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*q_proj": {"bits": 2}}}, "bits = 2"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"(": {}}}, "how the model in .* is quantised"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "groups of 1 by 0"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "hadamard"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype = 'fp4'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size = 32"),
        (
            COMPRESSED | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
            "transform_config.*hadamard",
        ),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"format": "dense"}, "format = 'dense'"),
        (with_weights(num_bits=3), "num_bits = 3"),
        (with_weights(strategy="attn_head"), "attn_head"),
        (with_weights(type="float", group_size=64), "group_size = 64"),
        (with_weights(type="float", symmetric=False), "symmetric = False"),
    ],
)
def test_unknown_scheme_is_refused_by_config_json_alone(tmp_path, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(StartupError, match=reason):
        read_spec(tmp_path / "config.json")


def with_first(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "reason"),
    [
        ("ct-fp8-channel", "weight_scale", None, "lacks the tensor"),
        ("ct-w4", "weight_packed", None, "lacks the tensor"),
        ("ct-w4-actorder", "weight_g_idx", None, "lacks the tensor"),
        ("ct-nvfp4", "weight_global_scale", None, "lacks the tensor"),
        ("fp8-block", "weight_scale_inv", None, "lacks the tensor"),
        ("awq", "qzeros", None, "lacks the tensor"),
        ("gptq-8", "g_idx", None, "lacks the tensor"),
        ("fp8-block", "weight_scale_inv", lambda each: each.T, r"shape \(2, 4\), but config.json implies \(4, 2\)"),
        ("ct-fp8-channel", "weight_scale", lambda each: each.T, "has shape"),
        ("ct-w4", "weight_scale", lambda each: each[:, :1], "has shape"),
        ("gptq", "qweight", lambda each: each[1:], "has shape"),
        ("awq", "scales", lambda each: each.T, "has shape"),
        ("ct-w4", "weight_shape", lambda each: each - 1, r"says \(63, 63\)"),
        ("ct-fp8-tensor", "weight", lambda each: each.to(torch.float8_e5m2), "type F8_E5M2"),
        ("ct-w8a8", "weight", lambda each: each.bfloat16(), "type BF16"),
        ("ct-nvfp4", "weight_scale", lambda each: each.view(torch.uint8), "type U8"),
        ("ct-fp8-tensor", "weight", with_first(math.nan), "NaN"),
        ("fp8-block", "weight", with_first(-math.nan), "NaN"),
        ("gptq", "scales", with_first(math.inf), "infinite or NaN"),
        ("ct-mxfp4", "weight_scale", with_first(255), "infinite or NaN"),
        ("modelopt-nvfp4", "weight_scale", with_first(math.nan), "infinite or NaN"),
        ("modelopt-nvfp4", "weight_scale_2", with_first(math.nan), "infinite or NaN"),
        ("ct-nvfp4", "weight_global_scale", with_first(0), "infinite or NaN"),
        ("gptq-8", "g_idx", with_first(7), "aren't in groups of 32"),
        ("gptq", "g_idx", with_first(1), "several groups"),
        ("modelopt-fp8", "pre_quant_scale", lambda _: torch.ones(64), "no meaning"),
        ("ct-fp8-tensor", "weight_zero_point", lambda _: torch.ones(1), "isn't zero"),
        ("ct-w4", "weight_zero_point", lambda _: torch.full([64, 2], 8, dtype=torch.int8), "4 bits"),
    ],
)
def test_damaged_tensor_is_named_with_the_cause(tmp_path, name, part, change, reason):
    def damage(tensors):
        old = tensors.pop(key, None)
        return tensors | {key: change(old).contiguous()} if change else tensors

    folder, key = copy_checkpoint(name, tmp_path), f"{QUERIES}.{part}"
    edit_tensors(folder, damage)
    with pytest.raises(StartupError, match=reason) as refusal:
        read_queries(folder)
    assert key in str(refusal.value)


def test_truncated_file_is_refused_with_the_tensor_that_it_ends_in(tmp_path):
    file = copy_checkpoint("gptq", tmp_path) / "model.safetensors"
    codes, data = load_file(file)[f"{QUERIES}.qweight"].numpy().tobytes(), file.read_bytes()
    file.write_bytes(data[: data.index(codes) + 5])
    with pytest.raises(StartupError, match=f"model.safetensors is truncated: it ends in the tensor {QUERIES}.qweight"):
        CheckpointTensors(file.parent)


def test_layer_that_no_group_targets_is_refused_once_it_is_needed(tmp_path):
    folder = copy_checkpoint("ct-mixed-floats", tmp_path)
    settings = settings_of(folder)
    settings["config_groups"] = {k: v for k, v in settings["config_groups"].items() if v["targets"] != ["Linear"]}
    edit_json(folder / "config.json", quantization_config=settings)
    source = CheckpointTensors(folder)
    with pytest.raises(StartupError, match=r"o_proj\.weight is quantised, but config\.json doesn't say how"):
        source.read_quantized("model.layers.0.self_attn.o_proj.weight", (64, 64))


@pytest.mark.parametrize(
    ("pattern", "layer"),
    [
        (r"model\.language_model\.layers\.0\.", "language_model.model.layers.0.mlp.up_proj"),
        (r"model\.layers\.1\.", "model.language_model.layers.1.mlp.up_proj"),
        (r".*mlp\.experts\..*\.down_proj", "model.layers.0.block_sparse_moe.experts.1.w2"),
    ],
)
def test_patterns_match_the_names_that_transformers_gives_layers(pattern, layer):
    reader = GptqReader({"bits": 4, "dynamic": {pattern: {"bits": 8}}})
    assert (reader.scheme_of(layer).bits, reader.scheme_of(QUERIES).bits) == (8, 4)
