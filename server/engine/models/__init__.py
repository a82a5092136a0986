"""Model code, written against `Backend`."""
