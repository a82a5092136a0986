"""The bookkeeping of the paged KV cache: allocation, prefix caching and swap. The tensors are the runner's.

Start at `manager.py`.
"""
