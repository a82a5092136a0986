"""`headway bench`: a load generator for any OpenAI-compatible server. It knows nothing of the engine.

Start at `command.py` for the options, and `benchmark.py` for a run.
"""
