"""Vision towers: from an image's pixels to the rows that replace its placeholders, a few milliseconds at a time.

Start at `tower.py` for a forward pass. `loader.py` lists the families, each of which has a short file here.
"""
