"""The HTTP API, which reaches the engine only through `EngineClient`.

Start at app.py, which puts the folders together, and then read generation/adapter.py. server.py runs the app.
"""
