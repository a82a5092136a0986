"""Chooses a token from logits, as a function of the request and its tokens alone.

Start at `params.py` and `sampler.py`, at `batched.py` for a GPU, and at `grammar.py` for structured output.
"""
