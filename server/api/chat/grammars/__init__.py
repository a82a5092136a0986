"""The means to write the grammar that forces a call, in JSON or in a family's own syntax. It knows no family.

Start at lark.py. arguments.py has what the syntaxes other than JSON share.
"""
