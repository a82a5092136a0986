"""From a prompt to its tokens and their text. Knows nothing of HTTP."""
