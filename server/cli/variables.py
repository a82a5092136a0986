"""The environment variables: `HEADWAY_*`, and vLLM's `VLLM_*`."""

import os
import re

PREFIX = "HEADWAY_"
VLLM_PREFIX = "VLLM_"
VLLM_API_KEY = "VLLM_API_KEY"
# What Kubernetes gives every pod for a Service whose name is, or starts with, headway or vllm.
SERVICE_LINK = re.compile(
    r"(\w+_)?(SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=)"
)


def variable_for(key: str) -> str:
    return PREFIX + key.upper().replace("-", "_")


def read_variables(prefix: str = PREFIX) -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(prefix) and not SERVICE_LINK.match(f"{name.removeprefix(prefix)}={value}")
    }
