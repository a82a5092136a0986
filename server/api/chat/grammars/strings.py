"""Terminals for the strings that a JSON schema allows, in a syntax that writes them without escapes."""

from llguidance import regex_to_lark

from headway.sampling.json_schema.patterns import ANY_CHARACTER, TOKEN

DATE = (
    r"(?:\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)"
)
HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{HOUR_AND_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{HOUR_AND_MINUTE})"
HOURS_TO_SECONDS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
GROUP = "[0-9A-Fa-f]{1,4}"
IN_MAILBOX = r"[\w!#$%&'*+/=?^`{|}~-]+"
IN_URI = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"


def _groups(fewest: int, most: int) -> str:
    """Some groups of an IPv6 address, with colons between them."""
    return f"(?:{GROUP}(?::{GROUP}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""


# Those that llguidance knows in JSON.
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(?:\d+W|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{HOURS_TO_SECONDS})?|{HOURS_TO_SECONDS})",
    "email": rf"{IN_MAILBOX}(?:\.{IN_MAILBOX})*@{LABEL}(?:\.{LABEL})+",
    "hostname": rf"{LABEL}(?:\.{LABEL})*",
    "ipv4": rf"{OCTET}(?:\.{OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))]),
    "uuid": "[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{IN_URI}(?:#{IN_URI})?",
}


def terminal(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/"


def of_length(fewest: int, most: int | None) -> str:
    return terminal(f"{ANY_CHARACTER}{{{fewest},{'' if most is None else most}}}")


def matching(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, while a terminal must match all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    return terminal("|".join(map(_whole, branches)))


def _whole(tokens: list[str]) -> str:
    starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    anything = f"{ANY_CHARACTER}*"
    return f"{'' if starts else anything}(?:{''.join(tokens[starts : len(tokens) - ends])}){'' if ends else anything}"
