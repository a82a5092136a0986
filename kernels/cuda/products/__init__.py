"""Matrix products: of plain and quantised weights, of stacks of them, and of adapters. Start at `matmul.py`."""
