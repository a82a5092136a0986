"""Turns a JSON schema into one that llguidance can enforce. Start at `enforcement.py`."""
