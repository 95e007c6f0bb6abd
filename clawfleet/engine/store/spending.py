"""`spending.json`: the most that a run may have been charged, over all its launches and its requests in flight.

Under a budget it is on disk before a request is sent, so the budget holds even if the answer never is.
"""

import logging
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from clawfleet.engine.form import validated
from clawfleet.engine.store.files import replace_json
from clawfleet.engine.userfiles import read_object
from clawfleet.errors import InputError, unknown_version

VERSION = 1
NAME = "spending.json"

_log = logging.getLogger(__name__)
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Spending(BaseModel):
    tokens: _Amount
    dollars: _Amount


def write_spending(output: Path, tokens: float, dollars: float) -> None:
    replace_json(output / NAME, {"version": VERSION, "tokens": max(tokens, 0), "dollars": max(dollars, 0)})


def read_spending(output: Path) -> tuple[float, float]:
    """Tokens and dollars, which are 0 if the file is absent or damaged."""
    path, version = output / NAME, None
    try:
        row = read_object(path, "spending") if path.exists() else {"tokens": 0, "dollars": 0}
        if not (isinstance(version := row.get("version"), int) and version > VERSION):
            found = validated(_Spending, row, f"spending {path}")
            return found.tokens, found.dollars
    except InputError as error:
        _log.warning("%s; what was spent is counted from the journals", error)
        return 0, 0
    raise InputError(f"spending {path}: {unknown_version(version, VERSION)}")
