"""Reading and validating what users write: JSON, TOML and text files, and flags.

Every problem is an `InputError` of one line that names the file or flag, the field and the cause. This module needs
only the standard library, so the motion benchmark can use it. `strict_model` adds validation with pydantic.
"""

import difflib
import json
import os
import re
import reprlib
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from clawfleet.errors import InputError

MAX_BYTES = 16 << 20
_MAX_TOML_BYTES = 1 << 20  # its parser is slow
_MAX_TEXT_BYTES = 1 << 20
_MAX_KEY_PARTS = 32  # the parser's time grows with the square of a dotted key's parts
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{_MAX_KEY_PARTS}}}""")


def user_path(path: str | Path) -> Path:
    """Expands `~` in a path that the user typed."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def read_object(path: Path, what: str, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """Reads the JSON object in `path`. `what` names the kind of file in errors."""
    return _read_mapping(path, what, lambda data: json.loads(data, object_pairs_hook=_without_repeats), max_bytes)


def read_toml(path: Path, what: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    def parse(data: bytes) -> dict[str, Any]:
        text = data.decode("utf-8-sig")
        if found := _LONG_KEY.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"line {line} has a key of more than the limit of {_MAX_KEY_PARTS} dotted parts")
        return tomllib.loads(text)

    return _read_mapping(path, what, parse, _MAX_TOML_BYTES)


def read_text(path: Path, what: str, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Reads UTF-8 text, without its byte-order mark and with plain newlines."""
    text: str = read_with(path, what, lambda data: data.decode("utf-8-sig"), max_bytes)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_mapping(path: Path, what: str, parse: Callable[[bytes], Any], max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    if not isinstance(value := read_with(path, what, parse, max_bytes), dict):
        raise InputError(f"{what} {path}: expected a JSON object, found {type(value).__name__}")
    return value


def read_with(path: Path, what: str, parse: Callable[[bytes], Any], max_bytes: int = MAX_BYTES) -> Any:
    """Returns `parse` of the file's bytes. A ValueError from it becomes an InputError that names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise ValueError(f"larger than the limit of {max_bytes >> 20} MiB")
        return parse(data)
    except OSError as error:
        raise InputError(f"{what} {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{what} {path}: not valid JSON at {where}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{what} {path}: is not UTF-8 text, at byte {error.start}; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{what} {path}: nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{what} {path}: {str(error).partition('; use sys.')[0]}") from None  # advice for programmers


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"key {key!r} is given {count} times")
    return dict(pairs)


@dataclass(frozen=True)
class JsonFields:
    """One JSON object of a file, whose fields are checked as they are read."""

    prefix: str  # of error messages: the file, and the place of this object in it
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, what: str) -> "JsonFields":
        return cls(f"{what} {path}: ", read_object(path, what))

    def fail(self, key: str, cause: str) -> NoReturn:
        raise InputError(f"{self.prefix}{key}: {cause}")

    def only(self, keys: Collection[str]) -> None:
        """Rejects any key that is not among `keys`."""
        for key in self.values:
            if key not in keys:
                advice = suggest_key(key, keys) or f"use {', '.join(keys)}"
                self.fail(key if key.isidentifier() and len(key) < 40 else reprlib.repr(key), f"unknown key; {advice}")

    def get(self, key: str, expected: str, valid: Callable[[Any], object], default: object = None) -> Any:
        """Returns a field that passes `valid`; `expected` describes such a value. With no default it is required."""
        if key not in self.values and default is None:
            self.fail(key, f"missing; expected {expected}")
        value = self.values.get(key, default)
        if not valid(value):
            self.fail(key, f"expected {expected}, found {reprlib.repr(value)}")
        return value

    def section(self, key: str) -> "JsonFields":
        values = self.get(key, "an object with printable keys", lambda v: type(v) is dict and "".join(v).isprintable())
        return JsonFields(f"{self.prefix}{key}.", values)

    def sections(self, key: str, limit: int) -> list["JsonFields"]:
        """A list of objects, which is empty if left out."""

        def valid(value: Any) -> bool:
            return type(value) is list and len(value) <= limit and all(type(item) is dict for item in value)

        items = self.get(key, f"a list of at most {limit} objects", valid, [])
        return [JsonFields(f"{self.prefix}{key}[{index}].", item) for index, item in enumerate(items)]

    def text(self, key: str) -> str:
        return self.get(key, "a line of text", lambda v: type(v) is str and v and v.isprintable())

    def count(self, key: str, limit: int, default: int | None = None) -> int:
        return self.get(key, f"a whole number from 1 to {limit}", lambda v: type(v) is int and 1 <= v <= limit, default)

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        expected = f"a number from {low:g} to {high:g}"
        return float(self.get(key, expected, lambda v: type(v) in (int, float) and low <= v <= high, default))

    def choice(self, key: str, options: Collection[Any], default: str | None = None) -> Any:
        return self.get(key, " or ".join(map(json.dumps, options)), lambda v: v in list(options), default)


def is_given(config: Any, name: str) -> bool:
    """Whether a field of a config dataclass differs from its default, in value or in type."""
    value, default = getattr(config, name), getattr(type(config), name)
    return type(value) is not type(default) or value != default


def flag_name(config: Any, name: str) -> str:
    """The command-line flag that changes a field of a config dataclass from its default."""
    flag = name.removesuffix("s") if name.endswith("_args") else name  # such a flag is repeated for each argument
    return f"--{'no-' if getattr(type(config), name) is True else ''}{flag.replace('_', '-')}"


def check_choice(config: Any, name: str, choices: Sequence[str]) -> None:
    if is_given(config, name) and (value := getattr(config, name)) not in choices:
        raise InputError(f"{flag_name(config, name)}: expected {' or '.join(choices)}, found {value!r}")


def check_range(config: Any, name: str, low: int, high: int) -> None:
    if is_given(config, name) and not (type(value := getattr(config, name)) is int and low <= value <= high):
        raise InputError(f"{flag_name(config, name)}: expected a whole number from {low} to {high}, found {value!r}")


def check_bool(config: Any, name: str) -> None:
    if not isinstance(value := getattr(config, name), bool):
        raise InputError(f"--{name.replace('_', '-')}: expected true or false, found {value!r}")


def reject_given(config: Any, names: Sequence[str], cause: str) -> None:
    """Raises `InputError` for the first of these fields that differs from its default."""
    for name in names:
        if is_given(config, name):
            raise InputError(f"{flag_name(config, name)}: {cause}")


def suggest_key(key: str, known: Collection[str]) -> str | None:
    """Advice that names the known key nearest to a misspelt one, if any is near."""
    nearest = difflib.get_close_matches(key[:80].lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else None
