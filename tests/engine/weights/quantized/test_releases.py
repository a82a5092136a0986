"""The families in the layouts of their own quantised releases, against transformers' dequantisation, and stacks."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from checkpoints import MULTIMODAL, edit_json, load_in_float32, save_tiny_family
from safetensors.torch import load_file, save_file
from tiny_quantized import PROMPT, copy_checkpoint, edit_tensors
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headway import EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.weights import shards
from headway.engine.weights.loader import MatrixRef, WeightLoader
from headway.engine.weights.tensors import CheckpointTensors
from headway_kernels.reference import ReferenceBackend

EXPERTS = "model.layers.0.mlp.experts"
SIZES = {"hidden_size": 64, "intermediate_size": 64}
MIXTURE = SIZES | {"moe_intermediate_size": 32}
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
PROJECTION = re.compile(r"(?<!router\.)proj\w*(\.weight)?$")


def loader_of(folder):
    return WeightLoader(CheckpointTensors(folder), torch.float32, ReferenceBackend(1))


def in_fp8(tensors, settings):
    """The tensors as transformers quantises them, and as it dequantises those again."""
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(scale_fmt="float", **settings))
    stored, twin = dict(tensors), dict(tensors)
    for name in filter(PROJECTION.search, tensors):
        parts = Fp8Quantize(quantizer).convert({name: [tensors[name]]})
        if len(parts) == 2:  # it passes over what its blocks don't divide
            codes, scales = parts.values()
            twin[name] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
            stored |= parts
            if settings["activation_scheme"] == "static":  # as in Mistral's files
                stored[f"{name}_scale_inv"] = scales if codes.ndim == 3 else scales.squeeze()
                stored[re.sub(r"[._]weight$", ".", name if codes.ndim == 2 else f"{name}_") + "activation_scale"] = (
                    torch.ones(codes.shape[:-2])
                )
    return stored, twin


def assert_serves_as_twin(folder, stored, twin, settings, *, nested=False):
    original = shutil.copytree(folder, folder.with_name("twin"))
    save_file(twin, original / "model.safetensors")
    with torch.no_grad():
        logprobs = load_in_float32(original)(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    expected = logprobs[range(len(PROMPT) - 1), PROMPT[1:]]

    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (config["text_config"] if nested else config)["quantization_config"] = settings
    edit_json(folder / "config.json", **config)
    engine = LLMEngine(EngineConfig(folder, num_threads=1))
    (output,) = engine.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    # The median, since rounded activations may send a token to another expert.
    assert (torch.tensor([each.logprob for each in output.prompt_logprobs]) - expected).abs().median() < 0.03


@pytest.mark.parametrize(
    ("family", "sizes", "settings", "unused"),
    [
        ("deepseek_v3", MIXTURE, BLOCKS, "model.layers.2.eh_proj"),
        ("glm4_moe", MIXTURE, BLOCKS, "model.layers.2.eh_proj"),
        ("qwen3_next", MIXTURE, BLOCKS, "mtp.layers.0.self_attn.q_proj"),
        ("qwen3_5_moe", MIXTURE, BLOCKS, "model.visual.blocks.0.attn.up_proj"),
        ("gemma4", MIXTURE, BLOCKS, "model.audio_tower.up_proj"),
        ("mistral3", SIZES, STATIC, "vision_tower.up_proj"),
        ("mistral4", MIXTURE, STATIC, None),
    ],
)
def test_fp8_release_computes_what_its_twin_does(tmp_path, family, sizes, settings, unused):
    folder = Path(save_tiny_family(tmp_path / "model", family, **sizes))
    stored, twin = in_fp8(load_file(folder / "model.safetensors"), settings)
    assert any("down_proj" in name and each.itemsize == 1 for name, each in stored.items())
    if unused:  # it would be refused if it were read
        stored[f"{unused}.weight"] = torch.full([8, 8], torch.nan).to(torch.float8_e4m3fn)
    assert_serves_as_twin(folder, stored, twin, settings, nested=family in MULTIMODAL and settings is BLOCKS)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    folder = Path(save_tiny_family(tmp_path / "model", "gpt_oss", **SIZES))
    stored = load_file(folder / "model.safetensors")
    twin = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        grid = count, outputs, inputs // 32
        blocks, scales = torch.randint(256, (*grid, 16)).byte(), torch.randint(121, 124, grid).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        twin[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    assert_serves_as_twin(folder, stored, twin, {"quant_method": "mxfp4", "modules_to_not_convert": plain})

    stack = MatrixRef(f"{EXPERTS}.gate_up_proj", (4, 128, 64), transposed=True)
    for matrix, expected in zip(loader_of(folder).take_stacked(stack), twin[stack.name], strict=True):
        assert matrix.bits == 4
        assert torch.equal(matrix.dequantize(), expected.T)


def save_bare(folder, tensors, settings):
    save_file(tensors | {"model.norm.weight": torch.ones(4)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def test_fp8_experts_that_were_stacked_later_keep_a_scale_for_each_half(tmp_path):
    torch.manual_seed(0)
    stored, twin = in_fp8({"gate_proj": torch.randn(3, 8, 16), "up_proj": 9 * torch.randn(3, 8, 16)}, STATIC)
    joined = {
        f"{EXPERTS}.gate_up_proj{part}": torch.cat([stored[f"gate_proj{part}"], stored[f"up_proj{part}"]], dim=1)
        for part in ("", "_scale_inv")
    }
    weights = loader_of(save_bare(tmp_path, joined, STATIC))
    for name, matrices in twin.items():
        assert torch.equal(weights.read(MatrixRef(f"{EXPERTS}.2.{name}.weight", (8, 16))), matrices[2])


@pytest.mark.parametrize(
    ("name", "part", "change", "reason"),
    [
        ("ct-w4-stacked", "gate_up_proj.weight_scale", lambda each: each[:2], "no share for .* each of 3 experts"),
        ("ct-w4-stacked", "gate_up_proj.weight_shape", lambda each: each[:, :3], "no share for the gate and the up"),
        ("ct-w4-stacked", "down_proj.weight_scale", lambda each: each[:, 1:], r"shape \(63, 2\) for each expert"),
        ("modelopt-nvfp4-gpt-oss", "down_proj_weight_scale", lambda each: each.mT, "for each expert, but config.json"),
        ("modelopt-fp8-gpt-oss", "down_proj_weight_scale", lambda each: each / 0, "infinite or NaN"),
    ],
)
def test_damaged_stack_is_named_with_the_cause(tmp_path, name, part, change, reason):
    folder, key = copy_checkpoint(name, tmp_path), f"{EXPERTS}.{part}"
    edit_tensors(folder, lambda tensors: tensors | {key: change(tensors[key]).contiguous()})
    with pytest.raises(StartupError, match=f"{key} .*{reason}"):
        LLMEngine(EngineConfig(folder, num_threads=1))


def test_stack_in_a_format_that_has_none_is_refused(tmp_path):
    tensors = {f"{EXPERTS}.down_proj.qweight": torch.ones(2, 4, 32, dtype=torch.int32)}
    with pytest.raises(StartupError, match=f"{EXPERTS}.down_proj is quantised.*one by one"):
        CheckpointTensors(save_bare(tmp_path, tensors, {"quant_method": "gptq", "bits": 4}))


def test_header_is_not_parsed_again_for_each_tensor(tmp_path):
    tensors = {f"{EXPERTS}.{number}.up_proj.weight": torch.full([3, 5], float(number)) for number in range(20)}
    weights = loader_of(save_bare(tmp_path, tensors, None))
    with patch.object(shards, "safe_open", None), patch.object(shards, "json", None):
        assert all(torch.equal(weights.take(MatrixRef(name, (3, 5))), each) for name, each in tensors.items())


def test_tensors_need_not_be_aligned_in_their_file(tmp_path):
    file = save_bare(tmp_path, {"a.weight": (matrix := torch.arange(15.0).view(3, 5))}, None) / "model.safetensors"
    length = int.from_bytes((content := file.read_bytes())[:8], "little")
    file.write_bytes((length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :])
    assert torch.equal(loader_of(tmp_path).take(MatrixRef("a.weight", (3, 5), (slice(1, 3),))), matrix[1:])
