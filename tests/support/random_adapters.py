"""LoRA adapters in PEFT's format for any tiny model. Those of adapters.py, which PEFT itself made, prove the format."""

import json

import torch
from safetensors.torch import save_file

from headway.engine.weights.peft import CONFIG_FILE, WEIGHTS_FILE

RANK = 4
REFUSED = ("lm_head", "kv_b_proj", "shared_expert_gate", "router.proj")


@torch.no_grad()
def adapt(model, folder, names=None):
    """Adds an update to these linear layers of transformers' model, or to all that we take, and saves the adapter."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (name.endswith(names) if names else not name.endswith(REFUSED)):
            shapes = (RANK, module.in_features), (module.out_features, RANK)
            a, b = (torch.randn(shape, generator=generator).mul(0.1).bfloat16() for shape in shapes)
            module.weight += 2 * b.float() @ a.float()
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}))
    return {"enable_lora": True, "lora_modules": {"own": folder}}
