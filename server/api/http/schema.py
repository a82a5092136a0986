"""The base classes and field types of all bodies. `null` in a field means its default."""

import math
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from headway.scheduling.targets import MAX_DURATION_MS
from headway.sizes import json_size
from headway.turns import give_way, in_turns, slices

MAX_JSON_DEPTH = 100
MAX_JSON_CHARACTERS = 2**22
MAX_FIELDS = 1000
ENTRIES_IN_A_SLICE = 2000

T = TypeVar("T")


def check_size(value: T) -> T:
    """Limits the size of JSON that is written out again, into a prompt or a reply."""
    if not isinstance(value, str) and json_size(value, up_to=MAX_JSON_CHARACTERS) > MAX_JSON_CHARACTERS:
        raise ValueError(f"may have at most {MAX_JSON_CHARACTERS} characters as JSON")
    return value


def check_plain_json(value: Any, *, depth: int = 0) -> Any:
    """Python's parser lets through what can't be written as JSON again."""
    if depth > MAX_JSON_DEPTH:
        raise ValueError(f"is nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"holds {value}, which is not a finite number")
    if isinstance(value, dict | list):
        give_way()
        for inner in in_turns(value.values() if isinstance(value, dict) else value):
            check_plain_json(inner, depth=depth + 1)
    return value


def in_slices(value: object, check: ValidatorFunctionWrapHandler) -> object:
    """Checks a long mapping without holding the GIL throughout, and without an error for each of its entries."""
    if not isinstance(value, dict):
        return check(value)
    checked = {}
    for some in slices(value.items(), ENTRIES_IN_A_SLICE):
        checked.update(check(dict(some)))
    return checked


def int_if_whole(value: object) -> object:
    """Reads 4.0 as the integer 4, as JSON does. Beyond 2^53, a float may not be the number that was written."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


Many = Annotated[list[T], Field(fail_fast=True)]  # an error for each bad item would take seconds
TokenIds = Many[int]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31, description="Lower goes first.")]
DurationMs = Annotated[float, Field(gt=0, le=MAX_DURATION_MS)]
JsonObject = Annotated[dict[str, Any], AfterValidator(check_size), AfterValidator(check_plain_json)]


def must_be(wanted: str) -> WrapValidator:
    """One plain message for a union, in place of one for each of its members."""

    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"must be {wanted}") from None

    return WrapValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, given: object) -> object:
        """Limits the number of fields. It also gives way between a long list's objects."""
        give_way()
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"may have at most {MAX_FIELDS} fields")
        return {name: int_if_whole(value) for name, value in given.items()}


class ClosedBody(Body):
    """A body that refuses unknown keys, for settings in which a misspelt one would go unnoticed."""

    @model_validator(mode="after")
    def _refuse_other_keys(self) -> "ClosedBody":
        if self.model_extra:
            key = next(iter(self.model_extra))
            known = ", ".join(field.alias or name for name, field in type(self).model_fields.items())
            raise ValueError(f"unknown key {key!a:.80}; the known keys are: {known}")
        return self


class PriorityChange(Body):
    model_config = ConfigDict(extra="forbid")

    priority: Priority
