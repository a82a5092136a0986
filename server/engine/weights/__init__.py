"""Finds a model's files, and reads its tensors from them.

Start at `checkpoint.py`.
"""
