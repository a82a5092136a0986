"""What all bodies are made of."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

DEEPEST_JSON = 100


def check_plain_json(value: Any, *, depth: int = 0) -> Any:
    """Python's parser lets through what can't be written as JSON again."""
    if depth > DEEPEST_JSON:
        raise ValueError(f"is nested more than {DEEPEST_JSON} levels deep")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"holds {value}, which is not a finite number")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        check_plain_json(inner, depth=depth + 1)
    return value


TokenIds = Annotated[list[int], Field(fail_fast=True)]
JsonObject = Annotated[dict[str, Any], AfterValidator(check_plain_json)]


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


class ClosedBody(Body):
    """For settings in which a misspelt key would go unnoticed."""

    @model_validator(mode="after")
    def _refuse_other_keys(self) -> "ClosedBody":
        if self.model_extra:
            key = next(iter(self.model_extra))
            known = ", ".join(field.alias or name for name, field in type(self).model_fields.items())
            raise ValueError(f"unknown key {key!a:.80}; the known keys are: {known}")
        return self
