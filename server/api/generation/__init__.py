"""What all protocols that generate text share: making a submission of a body, and sending the reply.

Start at adapter.py, which says what a protocol must provide. routes.py serves any adapter over HTTP.
"""
