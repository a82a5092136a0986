"""The layers that models are made of: attention of three kinds, linear layers, MLPs, experts, norms and embeddings.

Start at `decoder.py` for a forward pass. `../builders/` loads them.
"""
