"""Images, from a client's URL or file to their tokens and their pixels. Both processes use it, and it needs no torch.

Start at `processor.py`. `decoding.py` reads files, and `families.py` knows how each model lays an image out.
`sources.py` finds the images in a chat, and `downloads.py` fetches those that are URLs.
"""
