"""Reads quantised checkpoints in transformers' layout into `Quantized` matrices, without rounding anything again.

Start at `reader.py`. `methods.py` chooses the reader by config.json. `stored.py`, `stacks.py`, `schemes.py` and
`unpacking.py` have what the formats share, and each other file is one format.
"""
