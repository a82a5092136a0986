"""The model families. Each is a file here, built from `layers/`, or runs as transformers' code through `hf/`.

Start at `llama.py` for a family, and at `loader.py` for the way from config.json to a model.
"""
