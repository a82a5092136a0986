"""The families that run as transformers' code, with our matrix products and paged attention put inside it.

Start at `families.py`, and then read `decoder.py`.
"""
