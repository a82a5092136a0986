"""The decoders: our own for the Llama family, and transformers' for the others. Both run on a `Backend`."""
