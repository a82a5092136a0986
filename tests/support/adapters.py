"""The LoRA adapters that PEFT made for the tiny models."""

from pathlib import Path

import torch
from checkpoints import load_in_float32
from safetensors.torch import load_file

FOLDER = Path(__file__).parent.parent / "fixtures" / "lora"
FOR_LLAMA = {name: str(FOLDER / name) for name in ("every_matrix", "patterns", "up_alone")}


@torch.no_grad()
def merged(base, adapter):
    """transformers' model with PEFT's updates added."""
    model = load_in_float32(base)
    for name, delta in load_file(FOLDER / adapter / "deltas.safetensors").items() if adapter else ():
        model.get_parameter(name).add_(delta)
    return model
