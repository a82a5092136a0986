"""Speculative decoding: tokens that are guessed, from a sequence's own text or by a model, and checked in one step.

Start at `drafter.py` for the first kind, and at `model_drafter.py` for the second.
"""
