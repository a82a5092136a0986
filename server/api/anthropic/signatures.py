"""The signature of a thinking block, which carries reasoning that the client asked not to be shown.

Clients send it back, so the model sees its earlier reasoning although the server keeps nothing. It is only encoded:
whoever has it could have asked for the text.
"""

import base64

PREFIX = "headway1:"


def signature_of(hidden_reasoning: str) -> str:
    """Never empty, since some clients drop a block that has no signature."""
    return PREFIX + base64.b64encode(hidden_reasoning.encode(errors="replace")).decode()


def reasoning_in(signature: str) -> str:
    """Empty for another provider's signature or a damaged one. A refusal would end the conversation for good."""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX)).decode() if signature.startswith(PREFIX) else ""
    except ValueError:
        return ""
