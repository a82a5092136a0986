"""Decides who runs in each step, and who holds which KV blocks. It uses no torch, no event loop and no clock.

Start at `scheduler.py`. What it takes in is in `sequence.py`, and what it gives out is in `plan.py`.
"""
