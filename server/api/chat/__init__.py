"""Conversations, whichever protocol brought them: their prompts, tool calls and reasoning. It knows no HTTP.

Start at conversation.py. dialect.py is the way into templates/, for the prompt, and formats/, for the answer.
"""
