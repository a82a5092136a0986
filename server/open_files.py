"""The limit on open files, which the server and `headway bench` both run into."""

import contextlib
import resource


def raise_open_file_limit() -> None:
    """Every open request holds a connection, and the usual limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if most == resource.RLIM_INFINITY else most, most))
