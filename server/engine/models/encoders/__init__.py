"""Encoders, whose tokens attend both ways. They keep no cache, and their hidden states go to a `Pooler`.

A family is one file here. Start at `bert.py`.
"""
