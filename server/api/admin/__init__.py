"""The routes for operators: the queue and its load, probes and metrics, and the live view.

Each file has its own routes. Start at queue.py.
"""
