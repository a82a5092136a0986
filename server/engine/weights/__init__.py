"""Finds a model's files, reads its tensors from them, and packs its matrices for a back end.

Start at `checkpoint.py` for the files, which needs no torch, and at `formats.py` for what a layer loads.
"""
