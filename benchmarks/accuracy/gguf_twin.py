"""Saves a GGUF of the architecture llama as the gguf package dequantises it: the twin that dequantized.py takes."""

import argparse
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


def load_twin(file: Path, original: str | Path) -> PreTrainedModel:
    """The original model, with each of its weights replaced by the file's."""
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the halves of each head
            weight = weight.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data.copy_(weight)
    if unused := stored.keys() - {"rope_freqs.weight"}:
        raise ValueError(f"The original has no tensor for {min(unused)}.")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("original", help="the model that it was made from, for its config and tokenizer")
    parser.add_argument("twin", type=Path, help="the folder to write")
    arguments = parser.parse_args()
    load_twin(arguments.file, arguments.original).save_pretrained(arguments.twin)
    AutoTokenizer.from_pretrained(arguments.original).save_pretrained(arguments.twin)


if __name__ == "__main__":
    main()
