"""The border between the frontend and an engine process: the messages, their transport, and restarts.

Start at `messages.py`, and then `supervisor.py`.
"""
