"""The parts of gpu_check.py. Start at `parts.py`, which lists them, and `check.py`, which runs them in time."""
