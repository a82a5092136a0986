"""Hosted tools, such as web search, which a provider would run on its own servers. We can't run them.

Agents offer them with every request, so a refusal would lock those agents out.
"""

import logging
import re
from collections.abc import Collection

from headway.errors import InvalidRequestError

logger = logging.getLogger(__name__)

MAX_TYPES_LOGGED = 100
TYPE_NAME = re.compile(r"[a-z][a-z0-9_]{0,49}")  # any other may be a prompt or a key in the wrong place

_logged: set[str] = set()


def leave_out_hosted_tools(types: Collection[str], *, is_demanded: bool) -> None:
    """Logs each `type` of tool the first time that it is left out.

    `is_demanded` says that `tool_choice` can't be met without one of them. The request is then refused.
    """
    if types and is_demanded:
        raise InvalidRequestError(
            f"tool_choice demands a tool of the type {next(iter(types))!r:.80}, which this server can't run.",
            "tool_choice",
            "unsupported_parameter",
        )
    for name in types:
        quoted = repr(name) if TYPE_NAME.fullmatch(name) else "(a text that is no name)"
        if quoted not in _logged and len(_logged) < MAX_TYPES_LOGGED:
            _logged.add(quoted)
            logger.warning("Leaving out tools of the type %s, which this server can't run", quoted)
