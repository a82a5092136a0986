"""The means to split a model's text into reasoning, content and tool calls as it arrives. It knows no family.

Start at parser.py, and then read reader.py.
"""
