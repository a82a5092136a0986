"""The `HEADWAY_*` environment variables."""

import os
import re

PREFIX = "HEADWAY_"
# What Kubernetes gives every pod for a Service whose name is, or starts with, headway.
SERVICE_LINK = re.compile(
    r"(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=)"
)


def variable_for(key: str) -> str:
    return PREFIX + key.upper().replace("-", "_")


def read_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(PREFIX) and not SERVICE_LINK.match(f"{name.removeprefix(PREFIX)}={value}")
    }
