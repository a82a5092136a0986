"""Reads a model from GGUF, llama.cpp's format, in which one file holds the config, the vocabulary and the weights.

Start at `model.py`. `config.py` and `tensors.py` restate a model in transformers' terms, which the rest of Headway
uses. The first goes by `architectures.py`. The second goes by `layout.py`, and only it needs torch.
"""
