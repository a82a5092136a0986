"""Tools and reasoning as text: how they go into a prompt and come out of an answer. Knows no HTTP and no tokens."""
