"""Gives a tiny checkpoint code or pickles of its own. Code that runs leaves a file named `ran` beside the folder."""

import json

import torch
from checkpoints import edit_json
from safetensors.torch import load_file

# It imports torch, as real ones do, which a server's frontend otherwise keeps out.
PREAMBLE = "import pathlib, torch, transformers\npathlib.Path({marker!r}).touch()\n"
CONFIG = """
class OwnConfig(transformers.{base}):
    def __init__(self, **settings):
        super().__init__(**settings | {{"max_position_embeddings": 500}})
"""
TOKENIZER = """
class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.add_tokens(["<own>"])
"""


def marker_of(folder):
    return folder.parent / "ran"


def write_module(folder, name, source):
    (folder / f"{name}.py").write_text(PREAMBLE.format(marker=str(marker_of(folder))) + source)


def add_own_config(folder, base="LlamaConfig"):
    write_module(folder, "own_config", CONFIG.format(base=base))
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own_config.OwnConfig"})


def add_own_tokenizer(folder, source=TOKENIZER):
    write_module(folder, "own_tokenizer", source)
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own_tokenizer.OwnTokenizer"]})


def pickle_weights(folder, names=("pytorch_model.bin",), change=lambda tensor: tensor, **options):
    tensors = {name: change(tensor.clone()) for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    places = {name: names[number % len(names)] for number, name in enumerate(tensors)}
    for file in names:
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file, **options)
    if len(names) > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
