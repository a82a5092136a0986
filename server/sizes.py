"""How large a user's value is, found without writing it out."""

from collections.abc import Mapping

from headway.turns import give_way


def json_size(value: object, *, up_to: int) -> int:
    """Its characters as compact JSON, with an escape as one. Counting stops once they exceed `up_to`."""
    size, pending = 0, [value]
    while pending and size <= up_to:
        match pending.pop():
            case str() as text:
                size += len(text) + 2
            case list() | tuple() as items:
                size += max(len(items) + 1, 2)
                pending += items if size <= up_to else ()
            case Mapping() as members:
                give_way()
                size += max(2 * len(members) + 1, 2)
                pending += (*members, *members.values()) if size <= up_to else ()
            case other:
                size += len(str(other))
    return size
