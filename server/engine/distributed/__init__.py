"""Tensor parallelism: one model on several processes. Rank 0 is the engine, and the others follow its plans.

Start at `ranks.py`. How a model is split is in `models/layers/`.
"""
