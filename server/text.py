"""Users' text, made fit for libraries that take only valid Unicode."""


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
