"""The base of the settings that users type, and the wording of what pydantic refuses in any file."""

import difflib
import re
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from clawfleet.errors import InputError, reworded
from clawfleet.utils.validation import read_object

_Model = TypeVar("_Model", bound=BaseModel)
_NUMBERS = (int, int | None, float, float | None)
_UNION_MEMBER = re.compile(r"int|float|str|bool|constrained-\w+|[\w-]*\[.*\]")  # pydantic puts it among the keys


class StrictModel(BaseModel):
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


def read_model(form: type[_Model], path: Path, what: str) -> _Model:
    """The JSON file at `path`; `what` names the kind of file in errors."""
    return validated(form, read_object(path, what), f"{what} {path}")


def validated(form: type[_Model], fields: Any, where: str) -> _Model:
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{where}: {describe_error(error, form)}") from None


def describe_error(error: ValidationError, form: type[BaseModel] | None = None, otherwise: str = "") -> str:
    """As "place.within.file: cause". `otherwise` is the advice for an unknown key that is like none of the form's."""
    first = tuple(form.model_fields)[:1] if form else ()  # it may decide what the other keys mean
    # A misspelt key explains the missing one.
    problem = min(error.errors(), key=lambda p: (p["type"] == "missing", p["loc"] != first))
    place = [str(part) for part in problem["loc"]]
    if problem["type"] == "extra_forbidden":
        key = place.pop()
        cause = f"unknown key {key!r:.80}{_advice(key, _keys_at(form, place), '' if place else otherwise)}"
    elif problem["type"] == "missing":
        cause = "required, but missing"
    elif problem["type"] in ("model_type", "dict_type", "dataclass_type"):
        cause = "expected an object"
    else:
        cause = reworded(problem["msg"].removeprefix("Value error, "))
    keys = [key if key.isprintable() else repr(key) for key in place if not _UNION_MEMBER.fullmatch(key)]
    return f"{'.'.join(key[:80] for key in keys)}: {cause}" if keys else cause


def _advice(key: str, known: list[str], otherwise: str) -> str:
    if nearest := difflib.get_close_matches(key[:80].lower(), known, n=1):
        return f"; did you mean {nearest[0]!r}?"
    return f"; {otherwise or 'use ' + ', '.join(known)}" if otherwise or known else ""


def _keys_at(form: type[BaseModel] | None, place: list[str]) -> list[str]:
    for key in place:
        if form and key in form.model_fields:  # else an index, or a key of a dict
            form = _form_in(form.model_fields[key].annotation)
    return [field.alias or name for name, field in form.model_fields.items()] if form else []


def _form_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type(BaseModel)):
        return annotation
    return next(filter(None, map(_form_in, get_args(annotation))), None)
