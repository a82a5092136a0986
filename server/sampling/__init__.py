"""From logits to a token, as a function of the request and its tokens alone."""
