"""Reshapes a conversation into one that the model's chat template shows in full.

Start at probe.py, which finds out what a template can do. history.py and fitting.py make up for what it can't.
"""
