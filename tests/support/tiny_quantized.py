"""What the tests share with the script that makes their tiny quantised checkpoints."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHECKPOINTS = Path(__file__).parent.parent / "engine/weights/quantized/checkpoints"
PART = re.compile(r"_proj[._](?!(\w+\.)?(weight|bias)$)")  # of a quantised layer
VOCAB_SIZE = 64
PROMPT = [2 + position * 37 % 61 for position in range(40)]


def save_tokenizer(folder):
    pieces = ["<s>", "</s>", *map(chr, range(ord("!"), ord("!") + VOCAB_SIZE - 2))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **specials).save_pretrained(folder)


def digest(matrix):
    """A number for each output, which changes with any weight's value or place."""
    return (matrix.double() @ torch.arange(matrix.shape[1]).double().sin().add(1.5)).float()


def copy_checkpoint(name, parent):
    """A folder that can be served. The tokenizer is the same for all, so it isn't kept with each."""
    folder = Path(shutil.copytree(CHECKPOINTS / name, parent / name))
    save_tokenizer(folder)
    return folder


def edit_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def read_oracle(name):
    """By the maker's dequantisation: the logprobs of `PROMPT` in transformers, and each matrix's shape and digest."""
    with safe_open(CHECKPOINTS / name / "oracle", "pt") as file:
        matrices = {key: (tuple(json.loads(shape)), file.get_tensor(key)) for key, shape in file.metadata().items()}
        return file.get_tensor("logprobs"), matrices


def assert_reads_as(folder, name, **options):
    """The folder holds the quantised matrices of the checkpoint `name`, and besides them only plain weights."""
    from headway.engine.weights.tensors import CheckpointTensors  # not in the environment that makes checkpoints

    source, (_, matrices) = CheckpointTensors(folder, **options), read_oracle(name)
    assert matrices
    for key, (shape, expected) in matrices.items():
        torch.testing.assert_close(
            digest(source.read_quantized(key, shape).dequantize()), expected, atol=2e-6, rtol=2e-6
        )
    assert not any(PART.search(key) or source.read_quantized(key, (1, 1)) for key in source.unread)
    return source
