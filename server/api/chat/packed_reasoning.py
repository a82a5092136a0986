"""Reasoning as a text that clients send back unread: a thinking block's signature, or an item's `encrypted_content`.

So the model sees its earlier reasoning although the server keeps nothing. It is only encoded, since whoever has it
could have asked for the text.
"""

import base64

PREFIX = "headway1:"  # tells it from another provider's


def pack_reasoning(reasoning: str) -> str:
    """Never empty, since some clients drop a block that has no signature."""
    return PREFIX + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for another provider's text or a damaged one. A refusal would end the conversation for good."""
    try:
        return (
            base64.b64decode(packed.removeprefix(PREFIX), validate=True).decode() if packed.startswith(PREFIX) else ""
        )
    except ValueError:
        return ""
