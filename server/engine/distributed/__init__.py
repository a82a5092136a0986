"""Tensor parallelism: one model on several processes. Rank 0 is the engine, and the others follow its plans.

Start at `runners.py` for a step, and at `coordinator.py` for the processes.
"""
