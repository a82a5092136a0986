"""The engine's start-up: it finds a device, loads the model, sizes the caches, and measures what a step costs.

Start at `loading.py`.
"""
