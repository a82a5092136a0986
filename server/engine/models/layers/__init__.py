"""The layers that models are made of. Each holds its weights, and computes with a back end's operations.

Start at `builder.py` for what a family can ask for, and at `decoder.py` for a forward pass.
"""
