"""The base of the settings that users type."""

import difflib
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

_NUMBERS = (int, int | None, float, float | None)


class Form(BaseModel):
    """An unknown key is refused, since a typo would change a score unseen. 4096.0 and "4096" are both 4096."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_flag(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in _NUMBERS:
            raise ValueError("expected a number")
        return value


def first_problem(error: ValidationError, form: type[Form], otherwise: str = "") -> str:
    """In a few words. `otherwise` is the advice for an unknown key that is like none of the form's."""
    first = next(iter(form.model_fields))  # it may decide what the other keys mean
    # A misspelt key explains the missing one.
    problem = min(error.errors(), key=lambda p: (p["type"] == "missing", p["loc"] != (first,)))
    return _describe(problem, problem["loc"], form, otherwise)


def _describe(problem: Any, place: tuple[Any, ...], form: type[Form], otherwise: str = "") -> str:
    key = str(place[0]) if place else "a key"
    kinds = get_args(form.model_fields[key].annotation) if len(place) > 1 and key in form.model_fields else ()
    if inner := [kind for kind in kinds if type(kind) is type(Form) and issubclass(kind, Form)]:
        return f"{key}: {_describe(problem, place[1:], inner[0])}"
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key.lower(), form.model_fields, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else otherwise or f"use {', '.join(form.model_fields)}"
        return f"unknown key {key!r}; {advice}"
    if problem["type"] == "missing":
        return f"{key}: required, but missing"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message[0].lower()}{message[1:]}"
