"""From the --ssl flags to a TLS context. uvicorn's own builder doesn't say which file is at fault, and may prompt."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.errors import StartupError

logger = logging.getLogger(__name__)


def tls_context(
    ssl_certfile: Path | None,
    ssl_keyfile: Path | None,
    ssl_keyfile_password: str | None,
    ssl_ca_certs: Path | None,
    ssl_cert_reqs: int,
    ssl_ciphers: str | None,
) -> ssl.SSLContext | None:
    if ssl_certfile is None:
        others = {
            "--ssl-keyfile": ssl_keyfile,
            "--ssl-keyfile-password": ssl_keyfile_password,
            "--ssl-ca-certs": ssl_ca_certs,
            "--ssl-cert-reqs": ssl_cert_reqs,
            "--ssl-ciphers": ssl_ciphers,
        }
        if flag := next(filter(others.get, others), None):
            raise StartupError(f"{flag} needs --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_identity(context, ssl_certfile, ssl_keyfile, ssl_keyfile_password)
    _verify_clients(context, ssl_ca_certs, ssl.VerifyMode(ssl_cert_reqs))
    if ssl_ciphers:
        with _using("--ssl-ciphers", ssl_ciphers, "it selects no cipher"):
            context.set_ciphers(ssl_ciphers)
    return context


def _load_identity(context: ssl.SSLContext, certfile: Path, keyfile: Path | None, password: str | None) -> None:
    def give_password() -> str:
        if password is None:
            raise StartupError(f"The key in {str(keyfile or certfile)!r} is encrypted. Give --ssl-keyfile-password.")
        return password

    with _using("--ssl-certfile", certfile, "it holds no certificate in PEM format"):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certfile)
    problem = "it holds no private key in PEM format" + ("" if keyfile else ", and there is no --ssl-keyfile")
    problem += "" if password is None else ", or --ssl-keyfile-password is wrong"
    with _using("--ssl-keyfile" if keyfile else "--ssl-certfile", keyfile or certfile, problem):
        try:
            context.load_cert_chain(certfile, keyfile, give_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise ValueError("its key doesn't belong to the first certificate in --ssl-certfile") from error
            if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
                raise ValueError("OpenSSL finds the key or the certificate too weak") from error
            raise


def _verify_clients(context: ssl.SSLContext, ca_certs: Path | None, mode: ssl.VerifyMode) -> None:
    context.verify_mode = mode
    if ca_certs:
        with _using("--ssl-ca-certs", ca_certs, "it holds no certificate in PEM format"):
            context.load_verify_locations(ca_certs)
        if mode == ssl.CERT_NONE:
            logger.warning("Clients' certificates aren't checked: --ssl-ca-certs needs --ssl-cert-reqs 1 or 2")
    elif mode != ssl.CERT_NONE:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against.")


@contextmanager
def _using(flag: str, value: Path | str, problem: str) -> Iterator[None]:
    """`problem` stands in for OpenSSL's own words, which are no more than "PEM lib"."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = problem if isinstance(error, ssl.SSLError) else getattr(error, "strerror", None) or error
        raise StartupError(f"Can't use {flag} {str(value)!r}: {reason}.") from error
