"""The bookkeeping of the paged KV cache: allocation, prefix caching, swap and the host tier. Tensors are the runner's.

Start at `manager.py`.
"""
