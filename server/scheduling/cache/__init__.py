"""Who holds which KV blocks: allocation, prefix caching and swap.

Start at `manager.py`.
"""
