"""Splits a model's text into reasoning, content and tool calls while it is generated. It knows no tokens.

Start at parser.py. formats.py lists the ways in which models spell a call.
"""
