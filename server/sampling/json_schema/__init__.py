"""Turns a JSON schema into one that llguidance can enforce. `enforcement` is the way in."""
