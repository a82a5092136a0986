"""The caller's process: it holds every open request, and outlives any crash of an engine process. No torch.

Start at `request_state.py` for a request's life, and then `request_manager.py`, which drives it.
"""
