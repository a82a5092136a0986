"""The response store, which --enable-response-store turns on. Start at routes.py."""
