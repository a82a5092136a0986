"""Speculative decoding: tokens that are guessed from a sequence's own text, and checked in one step.

Start at `drafter.py`.
"""
