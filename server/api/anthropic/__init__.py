"""Anthropic's Messages API.

Start at messages.py, the adapter. request.py reads its body, and reply.py writes its blocks.
"""
