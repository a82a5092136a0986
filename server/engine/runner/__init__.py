"""Turns a step's plan into tensors, runs the model on them, and samples tokens.

Start at `base.py`, which has the step. `cpu.py` and `gpu.py` add what differs on their devices.
"""
