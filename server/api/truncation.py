"""Which messages a conversation loses first when it is too long for the context."""

from collections.abc import Mapping, Sequence
from typing import Any


def order_of_dropping(messages: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """Groups of indices that go together, oldest first.

    Earlier turns go whole, so that a chat still opens with its user. Then go the calls since the user last spoke, each
    with its results. Instructions, the user's last message and whatever ends the conversation stay.
    """
    roles = [message["role"] for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    groups: list[list[int]] = []
    for index, role in enumerate(roles):
        if role == "system":
            continue
        if not groups or role == "user" or (role == "assistant" and index > last_user):
            groups.append([])
        groups[-1].append(index)
    return [group for group in groups[:-1] if group[0] != last_user]
