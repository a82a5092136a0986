"""Cuts a refused request's parameter and path down to what the log may hold: no prompt, and no key."""

import re

from starlette.types import Scope

from headway.api.keys import ANYONE, Keys
from headway.api.middleware import secret_of
from headway.api.schemas.body import Body

MAX_PATH_CHARACTERS = 200
MAX_SCANNED_CHARACTERS = 2000  # beyond the logged part, so that a key at its end is still seen whole
MIN_SECRET_CHARACTERS = 8  # a placeholder such as "x" or "none" occurs in paths by chance
HIDDEN = "[key]"
PARAM_STEP = re.compile(r"\[\d{1,10}\]|\.?[^.\[]+|.")
# A segment of a path, and then a word in one.
PLACES_FOR_A_KEY = (re.compile(r"[^/]+"), re.compile(r"[\w.~+-]+"))


def loggable_param(param: str) -> str:
    """It ends before the first name that the client chose, such as a key of `logit_bias`."""
    fields = _field_names(Body)
    known, *steps = PARAM_STEP.findall(param)
    for step in steps:
        if not (re.fullmatch(r"\[\d+\]", step) or step.removeprefix(".") in fields):
            break
        known += step
    return str(known)


def _field_names(model: type[Body]) -> set[str]:
    """Of this model and all that derive from it. Building the OpenAPI schema for them would stall the loop."""
    return {field.alias or name for name, field in model.model_fields.items()}.union(
        *map(_field_names, model.__subclasses__())
    )


def loggable_path(scope: Scope, keys: Keys) -> str:
    """A base URL that was put together wrongly may hold a key, or a query whose ? was escaped."""

    def hide_if_key(match: re.Match[str]) -> str:
        key = keys.find(match[0])
        return HIDDEN if key and key is not ANYONE else match[0]

    path: str = scope["path"]
    if len(secret := secret_of(scope) or "") >= MIN_SECRET_CHARACTERS:
        path = path.replace(secret, HIDDEN)
    path = path.partition("?")[0][:MAX_SCANNED_CHARACTERS]
    for place in PLACES_FOR_A_KEY:
        path = place.sub(hide_if_key, path)
    return path[:MAX_PATH_CHARACTERS]
