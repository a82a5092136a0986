"""Finds a model's files, reads its tensors from them, and packs its matrices for a back end.

Start at `checkpoint.py` for the files, which needs no torch, and at `loader.py` for what a layer loads. `quantized/`
and `gguf/` read quantised checkpoints, `rounding.py` quantises plain ones, and `peft.py` reads LoRA adapters.
"""
