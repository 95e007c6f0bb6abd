"""Validation with pydantic: the base class for users' settings, and one-line messages for pydantic's errors."""

import re
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from clawfleet.errors import InputError, reworded
from clawfleet.utils.validation import read_object, suggest_key

_Model = TypeVar("_Model", bound=BaseModel)
_NUMBERS = (int, int | None, float, float | None)
_UNION_MEMBER = re.compile(r"int|float|str|bool|constrained-\w+|[\w-]*\[.*\]")  # pydantic puts it among the keys


class StrictModel(BaseModel):
    """Frozen, and rejects unknown keys, since a typo would silently change a score. 4096.0 and "4096" become 4096."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, protected_namespaces=()
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in _NUMBERS:
            raise ValueError("expected a number")
        return value


def read_model(model: type[_Model], path: Path, what: str) -> _Model:
    """Reads and validates the JSON file at `path`. `what` names the kind of file in errors."""
    return validated(model, read_object(path, what), f"{what} {path}")


def validated(model: type[_Model], fields: Any, where: str) -> _Model:
    """Validates `fields`, or raises an `InputError` that starts with `where`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{where}: {describe_error(error, model)}") from None


def describe_error(error: ValidationError, model: type[BaseModel] | None = None, otherwise: str = "") -> str:
    """Describes the most telling problem as "place.within.file: cause".

    `otherwise` is the advice for an unknown top-level key that resembles none of the model's.
    """
    first = tuple(model.model_fields)[:1] if model else ()  # its value may decide what the other keys mean
    # A misspelt key explains the missing one.
    problem = min(error.errors(), key=lambda p: (p["type"] == "missing", p["loc"] != first))
    place = [str(part) for part in problem["loc"]]
    if problem["type"] == "extra_forbidden":
        key = place.pop()
        cause = f"unknown key {key!r:.80}{_advice(key, _keys_at(model, place), '' if place else otherwise)}"
    elif problem["type"] == "missing":
        cause = "required, but missing"
    elif problem["type"] in ("model_type", "dict_type", "dataclass_type"):
        cause = "expected an object"
    else:
        cause = reworded(problem["msg"].removeprefix("Value error, "))
    keys = [key if key.isprintable() else repr(key) for key in place if not _UNION_MEMBER.fullmatch(key)]
    return f"{'.'.join(key[:80] for key in keys)}: {cause}" if keys else cause


def _advice(key: str, known: list[str], otherwise: str) -> str:
    if suggestion := suggest_key(key, known):
        return f"; {suggestion}"
    return f"; {otherwise or 'use ' + ', '.join(known)}" if otherwise or known else ""


def _keys_at(model: type[BaseModel] | None, place: list[str]) -> list[str]:
    for key in place:
        if model and key in model.model_fields:  # else an index, or a key of a dict
            model = _model_in(model.model_fields[key].annotation)
    return [field.alias or name for name, field in model.model_fields.items()] if model else []


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type(BaseModel)):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
