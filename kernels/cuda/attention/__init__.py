"""Paged attention: rotation, the KV cache and the softmax. Start at `launcher.py`."""
