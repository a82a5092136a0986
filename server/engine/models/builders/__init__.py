"""Loads layers by their names in the checkpoint, so that a family knows nothing of formats, ranks or devices.

Start at `builder.py`. Its `LayerBuilder` is all that a family sees, and has the methods of each other file.
"""
