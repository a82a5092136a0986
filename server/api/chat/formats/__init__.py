"""The ways in which model families write tool calls and reasoning. Each is spelled, read and enforced in one place.

Start at registry.py, which lists them. A new one is a `CallFormat` or a `TurnFormat`, and a line there.
"""
