"""Batches of requests: the command `headway run-batch`, and the worker behind the Batch API.

Both read a file with reader.py and lines.py, and get its lines answered through sender.py. The command starts at
job.py, and the worker at worker/.
"""
