"""OpenAI's HTTP API. Knows no tensors and no blocks."""
