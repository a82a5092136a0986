"""The models. A family is a file in `families/` that asks `builders/` for `layers/`, or transformers' code in `hf/`.

Start at `families/llama.py` for a family, and at `loader.py` for the way from config.json to a model.
"""
