"""Writes a checkpoint with a published model's shape and random weights, for timing where that model won't fit.

It has SmolLM2's tokenizer and the published names of tensors, so llama.cpp's convert_hf_to_gguf.py reads it too.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 49_152,  # a third of the real one, which beside a few layers would be most of a token's work
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "vocab_size": 248_320,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}
# With even attention, all tokens of a sequence would come to look alike, and would go to the same few experts.
QUERY_NORM = 4.0


def published_shapes(model: torch.nn.Module) -> Iterator[tuple[str, torch.Size]]:
    """transformers stacks a layer's experts, but checkpoints have them one by one."""
    for name, weight in model.named_parameters():
        prefix, is_stacked, kind = name.partition(".experts.")
        if not is_stacked:
            yield name, weight.shape
            continue
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for number, part in itertools.product(range(len(weight)), parts):
            yield f"{prefix}.experts.{number}.{part}.weight", weight[0].chunk(len(parts))[0].shape


def random_weight(name: str, shape: torch.Size) -> Tensor:
    if "norm" in name:
        return torch.full(shape, QUERY_NORM if "q_norm" in name else 1.0)
    if len(shape) == 1:  # the decays' rates and biases: a state lasts for tens of tokens
        return torch.randn(shape) / 2 - 2
    return torch.empty(shape).uniform_(-1, 1).mul_((3 / shape[-1]) ** 0.5)  # it keeps its inputs' size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    arguments = parser.parse_args()
    tokenizer, settings = AutoTokenizer.from_pretrained(TOKENIZER), dict(SHAPES[arguments.shape])
    settings["num_hidden_layers"] = arguments.layers or settings["num_hidden_layers"]
    config = AutoConfig.for_model(**settings, dtype="bfloat16", eos_token_id=tokenizer.eos_token_id)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(arguments.folder)
    tokenizer.save_pretrained(arguments.folder)

    torch.manual_seed(0)
    files: dict[str, str] = {}
    layers = itertools.groupby(published_shapes(model), key=lambda each: each[0].split(".")[:3])
    for number, (_, shapes) in enumerate(layers):  # a file for each, so that little memory will do
        tensors = {name: random_weight(name, shape).bfloat16() for name, shape in shapes}
        files |= dict.fromkeys(tensors, file := f"model-{number:05}.safetensors")
        save_file(tensors, arguments.folder / file, {"format": "pt"})
    (arguments.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    main()
