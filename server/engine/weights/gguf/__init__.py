"""Reads a model from GGUF, llama.cpp's format, in which one file holds the config, the vocabulary and the weights.

Start at `model.py`. `config.py` and `tensors.py` restate a model in transformers' terms, which the rest of Headway
uses. Only `tensors.py` and `blocks.py` need torch.
"""
