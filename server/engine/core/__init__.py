"""The engine process: it loads the model, and then schedules and runs steps. It sees token ids, never text.

Start at `main.py` for the process, and `engine_core.py` for a step.
"""
