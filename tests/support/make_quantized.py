"""Makes quantised checkpoints with the tools that people publish them with, and dequantises each with its own tool.

By default it remakes the tests' tiny ones, each with an oracle. With --model it quantises a real model, and
writes the twin that benchmarks/accuracy/dequantized.py takes. It needs no GPU, but an environment of its own:

    pip install llmcompressor==0.15.0 gptqmodel==7.5.0 nvidia-modelopt==0.49.0

Later releases dropped activation order, so ct-w4-actorder needs llmcompressor==0.12.0, with transformers==5.10.1.
"""

import argparse
import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from tiny_quantized import CHECKPOINTS, PROMPT, VOCAB_SIZE, digest, save_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SAMPLES, SAMPLE_TOKENS = 4, 256
KEPT_FILES = ("config.json", "model.safetensors", "quantize_config.json", "hf_quant_config.json")
ROUTERS_AND_HEAD = ("lm_head", "re:.*gate$", "re:.*router.*")
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SHAPE |= {"num_hidden_layers": 1, "max_position_embeddings": 512, "vocab_size": VOCAB_SIZE}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "tie_word_embeddings": False}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
NARROW |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "tie_word_embeddings": True}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
DELTA |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
GEMMA4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GEMMA4 |= {"global_head_dim": 16, "hidden_size_per_layer_input": 0}
FAMILIES = {
    "gpt2": {"n_inner": 96, "tie_word_embeddings": True, "max_position_embeddings": SAMPLE_TOKENS},
    "gemma2": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mistral": {"intermediate_size": 128, "num_key_value_heads": 4},  # AWQ takes outputs 64 at a time
    "mixtral": {"num_local_experts": 3, "intermediate_size": 32},
    "gpt_oss": NARROW | {"num_local_experts": 3, "sliding_window": 9},
    "deepseek_v3": NARROW | LATENT | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
    "qwen3_5_moe_text": NARROW | DELTA | {"num_experts": 3, "shared_expert_intermediate_size": 32},
    "gemma4_text": NARROW | GEMMA4 | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2},
}


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype="auto")


def layers_with(folder, *parts):
    """The tensors of each layer that has any of these. A stack of experts counts as a layer."""
    layers = defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, part = re.sub(r"_proj$", "_proj.weight", name).replace("_proj_weight", "_proj.weight").rpartition(".")
        layers[layer][part] = tensor
    return {layer: tensors for layer, tensors in layers.items() if tensors.keys() & parts}


def llm_compressor(source, folder, samples, *, calibrated=False, stacked=False, ignore=ROUTERS_AND_HEAD, **settings):
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4 import base as fp4
    from compressed_tensors.utils import match_targets
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    settings |= {"targets": "Linear"} if "scheme" in settings else {}
    recipe = (GPTQModifier if calibrated else QuantizationModifier)(ignore=list(ignore), **settings)
    data = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(each) for each in samples]})
    model, tokenizer = load(source), AutoTokenizer.from_pretrained(source)
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, num_calibration_samples=len(samples))
    model.save_pretrained(folder, save_compressed=True)
    layers = layers_with(folder, "weight_scale")
    if stacked:  # the oracle still comes from the experts as they were saved one by one
        from llmcompressor.modeling import repack_moe

        repack_moe(model).save_pretrained(folder, save_original_format=False)

    config = QuantizationConfig(**json.loads((folder / "config.json").read_text())["quantization_config"])
    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
    for layer, tensors in layers.items():
        module = (torch.nn.Embedding if "embed" in layer else torch.nn.Linear)(1, 1)
        scheme = schemes[match_targets(layer, module, schemes)[0]]
        # The library would round its results to the scales' type, or FP4's to bfloat16.
        tensors = {part: each.float() if each.dtype == torch.bfloat16 else each for part, each in tensors.items()}
        with patch.object(fp4, "unpack_fp4_from_uint8", partial(fp4.unpack_fp4_from_uint8, dtype=torch.float32)):
            yield layer, BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]


def gptq_model(source, folder, samples, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    config = QuantizeConfig(device="cpu", offload_to_disk=False, pack_impl="original", **settings)
    is_awq = settings.get("quant_method") == "awq"
    model = GPTQModel.load(str(source), config)
    data = [{"input_ids": each, "attention_mask": [1] * len(each)} for each in samples]
    model.quantize(data, backend=BACKEND.AWQ_TORCH if is_awq else BACKEND.GPTQ_TORCH)
    model.save(str(folder))

    if is_awq:
        for layer, each in layers_with(folder, "qweight").items():
            yield (
                layer,
                dequantize_gemm(each["qweight"], each["qzeros"], each["scales"].float(), 4, config.group_size).T,
            )
        return
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH).model
    for layer, tensors in layers_with(folder, "qweight").items():
        module = model.get_submodule(layer)
        module.scales = tensors["scales"].float()
        weight = super(type(module), module).dequantize_weight()  # the subclass's is compiled, and in 16 bits
        yield layer, weight if model.config.model_type == "gpt2" and layer != "lm_head" else weight.T


def model_optimizer(source, folder, samples, *, preset, mlp_preset=None, kv_cache=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    config = dict(getattr(mtq, preset))
    config["quant_cfg"] = [*config["quant_cfg"], *(mtq.FP8_KV_CFG["quant_cfg"] if kv_cache else [])]
    if mlp_preset:
        rules = getattr(mtq, mlp_preset)["quant_cfg"]
        config["quant_cfg"] += [each for each in rules if each["quantizer_name"].startswith("*mlp") and "cfg" in each]
    model = mtq.quantize(load(source), config, lambda model: [model(torch.tensor([each])) for each in samples])
    export_hf_checkpoint(model, export_dir=folder)

    def dequantize(tensors):
        codes, scale = tensors["weight"], tensors["weight_scale"]
        shape = torch.Size([len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)])
        if "weight_scale_2" in tensors:
            kind, extra = qtensor.NVFP4QTensor, {"double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
        elif codes.dtype == torch.uint8:
            kind, extra = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}
        elif scale.ndim == 4:
            kind, extra, scale = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
        else:
            kind, extra, scale = qtensor.FP8QTensor, {}, scale.reshape(-1, 1)
        return kind(shape, torch.float32, codes).dequantize(scale=scale, **extra)

    for layer, tensors in layers_with(folder, "weight_scale").items():
        if tensors["weight"].ndim == 2:
            yield layer, dequantize(tensors)
            continue
        for number, original in enumerate(load_file(source / "model.safetensors")[layer]):  # gpt-oss's are transposed
            matrix = dequantize({k: v[number].T.contiguous() if v.ndim == 3 else v for k, v in tensors.items()})
            assert (matrix.T - original).norm() < 0.15 * original.norm()
            yield layer.replace("experts.", f"experts.{number}."), matrix


def transformers_fp8(source, folder, samples, **settings):
    """transformers quantises while it loads, but only onto a GPU. These are the two operations that it would run."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config, tensors = AutoConfig.from_pretrained(source), load_file(Path(source, "model.safetensors"))
    config.quantization_config = FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config.quantization_config)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({name: [tensors[name]]})
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    for layer, each in layers_with(folder, "weight_scale_inv").items():
        yield layer, Fp8Dequantize(quantizer)._dequantize_one(each["weight"], each["weight_scale_inv"], torch.float32)


def groups(**by_target):
    """llm-compressor's settings for a scheme of weights for each target."""
    names = {target: target if target[0].isupper() else f"re:.*{target}_proj$" for target in by_target}
    return {"config_groups": {each: {"targets": [names[each]], "weights": by_target[each]} for each in by_target}}


def ints(bits, group_size=-1, **others):
    return {"num_bits": bits, "type": "int", "group_size": group_size, **others}


def fp8(**others):
    return {"num_bits": 8, "type": "float", **others}


def recipes(group):
    """By name: the tool, its settings, and the family of the tiny model. `group` divides the model's widths."""
    ordered = {"desc_act": True, "act_group_aware": False}
    by_layer = {r"+:.*\.q_proj": {"bits": 8}, r"+:.*\.up_proj": {"group_size": 16}, r"-:.*\.o_proj": {}}
    by_layer["lm_head"] = {"bits": 8, "sym": True}
    mixed_ints = groups(
        q=ints(8, group),
        k=ints(8, group, symmetric=False),
        v=ints(8, symmetric=False),
        o=ints(4, symmetric=False),
        gate=ints(4),
        up=ints(4, 16),
        Linear=ints(8),
        Embedding=ints(4, group),
    )
    mixed_floats = groups(
        q=fp8(strategy="group", group_size=group),
        k=fp8(strategy="group", group_size=32, scale_dtype=torch.uint8),
        v=ints(8, None),
        Linear=fp8(strategy="block", block_structure=[48, 2 * group]),
    )
    w4 = groups(Linear=ints(4, group))
    return {
        "ct-fp8-tensor": (llm_compressor, {"scheme": "FP8", "kv_cache_scheme": fp8(strategy="tensor")}, "llama"),
        "ct-fp8-channel": (llm_compressor, {"scheme": "FP8_DYNAMIC"}, "gemma2"),
        "ct-fp8-block": (llm_compressor, {"scheme": "FP8_BLOCK"}, "mixtral"),
        "ct-w8a8": (llm_compressor, {"scheme": "W8A8"}, "qwen2"),
        "ct-w4": (llm_compressor, w4, "qwen3_moe"),
        "ct-w4-zeros": (llm_compressor, groups(Linear=ints(4, group, symmetric=False)), "phi3"),
        "ct-w4-actorder": (
            llm_compressor,
            groups(Linear=ints(4, group, actorder="group")) | {"calibrated": True},
            "llama",
        ),
        "ct-mixed-ints": (llm_compressor, mixed_ints | {"ignore": ()}, "llama"),
        "ct-mixed-floats": (llm_compressor, mixed_floats, "llama"),
        "ct-nvfp4": (llm_compressor, {"scheme": "NVFP4"}, "llama"),
        "ct-mxfp4": (llm_compressor, {"scheme": "MXFP4A16"}, "llama"),
        "ct-w4-deepseek": (
            llm_compressor,
            w4 | {"ignore": [*ROUTERS_AND_HEAD, "re:.*shared_experts.*"]},
            "deepseek_v3",
        ),
        "ct-nvfp4-stacked": (llm_compressor, {"scheme": "NVFP4", "stacked": True}, "gemma4_text"),
        "ct-w4-stacked": (llm_compressor, groups(Linear=ints(4, 16, symmetric=False)) | {"stacked": True}, "qwen3_moe"),
        "ct-fp8-gpt-oss": (llm_compressor, {"scheme": "FP8_DYNAMIC"}, "gpt_oss"),
        "gptq-qwen3-5": (gptq_model, {"bits": 4, "group_size": group}, "qwen3_5_moe_text"),
        "modelopt-nvfp4-gpt-oss": (model_optimizer, {"preset": "NVFP4_DEFAULT_CFG"}, "gpt_oss"),
        "modelopt-fp8-gpt-oss": (model_optimizer, {"preset": "FP8_DEFAULT_CFG"}, "gpt_oss"),
        "modelopt-nvfp4-gemma4": (model_optimizer, {"preset": "NVFP4_DEFAULT_CFG"}, "gemma4_text"),
        "gptq": (gptq_model, {"bits": 4, "group_size": 2 * group}, "llama"),
        "gptq-actorder": (gptq_model, {"bits": 4, "group_size": 2 * group, "sym": False} | ordered, "llama"),
        "gptq-v2": (gptq_model, {"bits": 4, "group_size": -1, "sym": False, "format": "gptq_v2"} | ordered, "qwen2"),
        "gptq-dynamic": (
            gptq_model,
            {"group_size": group, "sym": False, "dynamic": by_layer, "lm_head": True},
            "llama",
        ),
        "gptq-8": (gptq_model, {"bits": 8, "group_size": group} | ordered, "llama"),
        "gptq-gpt2": (gptq_model, {"bits": 4, "group_size": group}, "gpt2"),
        "gptq-mixtral": (gptq_model, {"bits": 4, "group_size": group}, "mixtral"),
        "awq": (gptq_model, {"quant_method": "awq", "format": "gemm", "group_size": group, "sym": False}, "mistral"),
        "modelopt-fp8": (model_optimizer, {"preset": "FP8_DEFAULT_CFG", "kv_cache": True}, "llama"),
        "modelopt-fp8-block": (model_optimizer, {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}, "llama"),
        "modelopt-nvfp4": (model_optimizer, {"preset": "NVFP4_DEFAULT_CFG"}, "llama"),
        "modelopt-mxfp4": (model_optimizer, {"preset": "MXFP4_DEFAULT_CFG"}, "llama"),
        "modelopt-mixed": (
            model_optimizer,
            {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG", "mlp_preset": "NVFP4_MLP_ONLY_CFG"},
            "llama",
        ),
        "fp8-block": (transformers_fp8, {"weight_block_size": (group // 2, group)}, "llama"),
        "fp8-ue8m0": (transformers_fp8, {"weight_block_size": (group, group), "scale_fmt": "ue8m0"}, "llama"),
    }


def save_tiny_model(folder, family):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {})))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=1 if "norm" in name or ("ln_" in name and "weight" in name) else 0, std=0.15)
        if weight.ndim == 2:  # some groups have no negative weight, and so a zero point of 0
            weight.data[2::9] = weight.data[2::9].abs() / 4
        if family == "gemma4_text" and "q_norm" in name:  # nothing else scales its scores
            weight.data /= 4
        if family == "qwen3_5_moe_text" and "norm" in name and "linear_attn" not in name:  # these add 1 themselves
            weight.data -= 1
    model.bfloat16().save_pretrained(folder)
    save_tokenizer(folder)


def restack(tensors, experts, count, is_gpt_oss):
    """For the families whose experts transformers loads only from stacks."""

    def stack(part):
        return torch.stack([tensors.pop(f"{experts}.{number}.{part}") for number in range(count)])

    for part, suffix in {"weight": "", "bias": "_bias"}.items():
        if f"{experts}.0.down_proj.{part}" not in tensors:
            continue
        if f"{experts}.0.gate_up_proj.{part}" in tensors:
            gate_up = stack(f"gate_up_proj.{part}")
        else:
            gate_up = torch.stack([stack(f"gate_proj.{part}"), stack(f"up_proj.{part}")], 1 + is_gpt_oss).flatten(1, 2)
        for name, each in {"gate_up_proj": gate_up, "down_proj": stack(f"down_proj.{part}")}.items():
            tensors[f"{experts}.{name}{suffix}"] = each.mT if is_gpt_oss and part == "weight" else each


def save_twin(twin, folder, source, matrices):
    """The checkpoint's own plain tensors, which a tool may have rescaled, and the dequantised matrices."""
    stored = load_file(folder / "model.safetensors")
    originals = load_file(Path(source, "model.safetensors"))
    tensors = {name: each for name, each in stored.items() if name.endswith((".weight", ".bias")) or name in originals}
    tensors |= matrices
    for name in [name for name in originals if name.endswith("experts.gate_up_proj")]:
        restack(tensors, name.removesuffix(".gate_up_proj"), len(originals[name]), f"{name}_bias" in originals)
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    if config.model_type == "mixtral":  # the tools rename its experts, and transformers loads only the original names
        names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
        tensors = {".".join(names.get(part, part) for part in key.split(".")): each for key, each in tensors.items()}
    config.save_pretrained(twin)
    AutoTokenizer.from_pretrained(source).save_pretrained(twin)
    save_file({name: each.float().contiguous() for name, each in tensors.items()}, twin / "model.safetensors")


def make_tiny(name, scratch):
    tool, settings, family = recipes(32)[name]
    source, made, twin, folder = scratch / "source", scratch / "made", scratch / "twin", CHECKPOINTS / name
    save_tiny_model(source, family)
    samples = torch.randint(2, VOCAB_SIZE, (SAMPLES, SAMPLE_TOKENS)).tolist()
    matrices = {f"{layer}.weight": weight for layer, weight in tool(source, made, samples, **settings)}
    save_twin(twin, made, source, matrices)
    model, info = AutoModelForCausalLM.from_pretrained(
        twin, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"]
    logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    folder.mkdir(parents=True, exist_ok=True)
    for file in KEPT_FILES:
        if (made / file).exists():
            shutil.copyfile(made / file, folder / file)
    digests = {key: digest(each.T if family == "gpt2" else each) for key, each in matrices.items()}
    shapes = {key: json.dumps((each.T if family == "gpt2" else each).shape) for key, each in matrices.items()}
    save_file(digests | {"logprobs": logprobs}, folder / "oracle", metadata=shapes)


def make_real(name, source, text, out):
    tool, settings, _ = recipes(64)[name]
    tokenizer = AutoTokenizer.from_pretrained(source)
    token_ids = tokenizer.encode(text.read_text(encoding="utf-8-sig"))[
        -SAMPLES * SAMPLE_TOKENS :
    ]  # the start is scored
    samples = torch.tensor(token_ids).view(SAMPLES, -1).tolist()
    matrices = {f"{layer}.weight": weight for layer, weight in tool(source, out / name, samples, **settings)}
    tokenizer.save_pretrained(out / name)
    save_twin(out / f"{name}-twin", out / name, source, matrices)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=recipes(32), metavar="NAME", help=", ".join(recipes(32)))
    parser.add_argument("--model", type=Path, help="a real model's folder")
    parser.add_argument("--text", type=Path, help="to calibrate it on")
    parser.add_argument("--out", type=Path, default=Path())
    arguments = parser.parse_args()
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores, its default is too few for itself
    torch.set_grad_enabled(False)
    for name in arguments.names:
        torch.manual_seed(0)
        if arguments.model:
            make_real(name, arguments.model, arguments.text, arguments.out)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                make_tiny(name, Path(scratch))


if __name__ == "__main__":
    main()
