"""Who runs in each step, and who holds which KV blocks. Knows no tensors, no event loop and no clock."""
