"""API keys: what each may do, and the file that says so."""

import hashlib
import logging
import math
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from headway.api.http.schema import DurationMs, Priority
from headway.engine.config import SchedulingPolicy
from headway.engine.processing.submission import check_priority
from headway.errors import StartupError
from headway.scheduling.sequence import Tenant
from headway.scheduling.targets import SchedulingParams

logger = logging.getLogger(__name__)

SECRET = re.compile(r"[!-~]+")  # what a client can put after "Bearer"


@dataclass(frozen=True, slots=True)
class ApiKey:
    """A key's rights, and the defaults of its requests."""

    tenant: Tenant
    priority: int = 0
    best_priority: int = -(2**31)
    scheduling: SchedulingParams = SchedulingParams()
    admin: bool = False
    cache_group: str | None = None
    tokens_per_minute: int | None = None
    over_quota_priority: int | None = None

    @property
    def viewer(self) -> str | None:
        """Whose stored things it may see: its own name, or None for everyone's."""
        return None if self.admin else self.tenant.name

    @property
    def cache_owner(self) -> str:
        """Whose prefix cache it uses. A group never meets a key that has the same name."""
        return f"group {self.cache_group}" if self.cache_group else f"key {self.tenant.name}"

    def priority_for(self, claim: int | None, policy: SchedulingPolicy) -> int:
        check_priority(claim or 0, policy)
        return 0 if policy == "fcfs" else max(self.priority if claim is None else claim, self.best_priority)


ANYONE = ApiKey(Tenant(), admin=True)
"""Who calls when keys are off."""


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")


class _Entry(_Table):
    key: str
    priority: Priority | None = None
    best_priority: Priority = -(2**31)
    ttft_slo_ms: DurationMs | None = None
    tpot_slo_ms: DurationMs | None = None
    buffer_response: bool | None = None
    max_queue_ms: DurationMs | None = None
    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    max_queued_reqs: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    admin: bool = False
    cache_group: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    tokens_per_minute: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    over_quota_priority: Priority | None = None

    def to_key(self, name: str) -> ApiKey:
        if not name.isprintable() or not 0 < len(name) <= 100:
            raise ValueError(f"the name {name!r:.120} must be 1 to 100 printable characters")
        if self.priority is not None and self.priority < self.best_priority:
            raise ValueError(f"{name!r} has a priority that is better (lower) than its best_priority")
        if self.over_quota_priority is not None and self.tokens_per_minute is None:
            raise ValueError(f"{name!r} has an over_quota_priority, but no tokens_per_minute")
        tenant = Tenant(name, self.weight, math.inf if self.max_queued_reqs is None else self.max_queued_reqs)
        scheduling = SchedulingParams(**self.model_dump(include=set(SchedulingParams.__dataclass_fields__)))
        others = self.model_dump(include={"admin", "cache_group", "tokens_per_minute", "over_quota_priority"})
        return ApiKey(tenant, self.priority or 0, self.best_priority, scheduling, **others)


class _File(_Table):
    version: Literal[1] = 1
    keys: dict[str, _Entry]


class Keys:
    """The keys from --api-key and --api-keys-file, found by their secrets. No message quotes a secret."""

    def __init__(self, secrets: Sequence[str], file: Path | None) -> None:
        self._secrets = list(dict.fromkeys(secrets))
        self.file = file
        self._read()

    def find(self, secret: str | None) -> ApiKey | None:
        if not (self._secrets or self.file):
            return ANYONE
        return self._by_digest.get(_digest(secret or ""))

    def named(self, name: str) -> ApiKey:
        """The key that owns a stored batch. One that has been removed since has the default settings."""
        return self._by_name.get(name) or ApiKey(Tenant(name))

    def reload(self) -> None:
        try:
            self._read()
            logger.info("Reread the API keys: there are now %d", len(self._by_digest))
        except StartupError as error:
            logger.error("The old API keys stay in force. %s", error)

    def _read(self) -> None:
        keys = [(secret, ApiKey(Tenant(f"api-key-{number}"))) for number, secret in enumerate(self._secrets, start=1)]
        by_digest: dict[bytes, ApiKey] = {}
        for secret, key in keys + (_read_file(self.file) if self.file else []):
            name = key.tenant.name
            if not SECRET.fullmatch(secret):
                raise StartupError(f"The API key {name!r} must be printable ASCII without spaces, and not empty.")
            if (twin := by_digest.setdefault(_digest(secret), key)) is not key:
                raise StartupError(f"The API keys {twin.tenant.name!r} and {name!r} have the same secret.")
        by_name = {key.tenant.name: key for key in by_digest.values()}
        if len(by_name) < len(by_digest):
            raise StartupError("Names like 'api-key-1' are taken by --api-key. Rename those in --api-keys-file.")
        self._by_digest, self._by_name = by_digest, by_name


def _read_file(path: Path) -> list[tuple[str, ApiKey]]:
    try:
        content = path.read_bytes()
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"  # as Windows saves it
        entries = _File.model_validate(tomllib.loads(content.decode(encoding))).keys
        return [(entry.key, entry.to_key(name)) for name, entry in entries.items()]
    except ValidationError as error:
        problem = _describe(error)
    except tomllib.TOMLDecodeError as error:
        problem = f"it isn't valid TOML: {error}"
    except RecursionError:
        problem = "it is nested too deeply"
    except UnicodeDecodeError:
        problem = "it isn't UTF-8 text"
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise StartupError(f"Can't use --api-keys-file {str(path)!r}: {problem}.")


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(map(str, problem["loc"]))
    if len(problem["loc"]) < 3 and where != "version":  # in a file of another shape, the names may be the secrets
        return 'it must hold a table for each key, like [keys.NAME] with key = "...", and nothing else but a version'
    if problem["type"] == "extra_forbidden":
        return f"{where!r} is unknown; the known settings are {', '.join(_Entry.model_fields)}"
    return f"{where!r}: {problem['msg']}"


def _digest(secret: str) -> bytes:
    """Looking up a hash takes a time that says nothing about the secret."""
    return hashlib.sha256(secret.encode()).digest()
