"""Anthropic's Messages API.

Start at messages.py, the adapter. request.py, turns.py, content.py and tools.py read a body, and reply.py writes blocks.
"""
