"""What all bodies are made of."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

TokenIds = Annotated[list[int], Field(fail_fast=True)]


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
            raise ValueError(f"unknown key {key!a:.80}; the known keys are: {', '.join(type(self).model_fields)}")
        return self
