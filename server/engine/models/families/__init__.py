"""The families that are built from our layers. Every file here is imported, and registers its `model_type`s.

Start at `llama.py`.
"""
