"""The engines: from a prompt to its tokens and their text. They know nothing of HTTP.

Start at `client.py`, the interface that the server uses, and then `async_engine.py`, which implements it.
"""
