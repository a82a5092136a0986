"""Turns a step's plan into tensors, runs the model on them, and samples tokens.

Start at `base.py`.
"""
