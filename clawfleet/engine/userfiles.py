"""Reading the JSON and TOML files that users write."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clawfleet.errors import InputError

MAX_BYTES = 16 << 20
_MAX_TOML_BYTES = 1 << 20  # its parser is slow
_MAX_TEXT_BYTES = 1 << 20
_MAX_KEY_PARTS = 32  # the parser's time grows with the square of a dotted key's parts
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{_MAX_KEY_PARTS}}}""")


def user_path(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def read_object(path: Path, what: str, most: int = MAX_BYTES) -> dict[str, Any]:
    """The JSON object in `path`; `what` names the kind of file in errors."""
    return _read(path, what, lambda data: json.loads(data, object_pairs_hook=_without_repeats), most)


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

    return _read(path, what, parse, _MAX_TOML_BYTES)


def read_text(path: Path, what: str, most: int = _MAX_TEXT_BYTES) -> str:
    """With no BOM, and a plain newline at each line's end."""
    text: str = read_with(path, what, lambda data: data.decode("utf-8-sig"), most)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read(path: Path, what: str, parse: Callable[[bytes], Any], most: int = MAX_BYTES) -> dict[str, Any]:
    if not isinstance(value := read_with(path, what, parse, most), dict):
        raise InputError(f"{what} {path}: expected a JSON object, found {type(value).__name__}")
    return value


def read_with(path: Path, what: str, parse: Callable[[bytes], Any], most: int = MAX_BYTES) -> Any:
    """What `parse` makes of the file's bytes. Its ValueError becomes an InputError that names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
        if len(data) > most:
            raise ValueError(f"larger than the limit of {most >> 20} MiB")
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
