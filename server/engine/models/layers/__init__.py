"""The layers that models are made of: linear, attention with its rotary tables, MLPs, experts, norms and embeddings.

Start at `builder.py` for what a family can ask for, and at `decoder.py` for a forward pass.
"""
