"""A run's batches: a file for each, written before the provider is asked to create it."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from clawfleet.engine.form import first_problem
from clawfleet.engine.store.files import replace_json, sync_folder
from clawfleet.engine.vlm.batch.names import NAME_PATTERN
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Reply
from clawfleet.errors import InputError, unknown_version

VERSION = 1
FOLDER = "batches"
NAME_DIGITS = 16
_ADVICE = "if you delete the file, those of its requests that are in no journal are paid for again"

_Name = Annotated[str, Field(pattern=NAME_PATTERN)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Batch(BaseModel):
    version: int = VERSION
    name: Annotated[str, Field(pattern=rf"^[0-9a-f]{{{NAME_DIGITS}}}$")]  # ours
    id: _Name | None = None  # the provider's; None until it is known to have created the batch
    token: _Name  # by which it is found until then
    submitted: str  # ISO 8601, UTC
    address: str
    model: dict[str, Any]  # its identity
    most: tuple[_Amount, _Amount]  # tokens and dollars
    requests: Annotated[list[str], Field(min_length=1)]  # their keys
    replies: dict[str, Reply] | None = None  # None until it has ended

    def path(self, output: Path) -> Path:
        return output / FOLDER / f"{self.name}.json"

    def write(self, output: Path) -> None:
        replace_json(self.path(output), self.model_dump())
        sync_folder(output)


def key_of(ask: Ask) -> str:
    """The same in every launch."""
    at = ask.occasion
    return hashlib.sha256(json.dumps([ask.digest, at.episode, at.step, at.stage, at.attempt]).encode()).hexdigest()[:32]


def read_batches(output: Path) -> list[Batch]:
    """A file that cannot be read is an error: to pass over it would be to pay for its requests again."""
    batches = []
    for path in sorted((output / FOLDER).glob("[0-9a-f]" * NAME_DIGITS + ".json")):
        try:
            fields = json.loads(path.read_bytes())
            if isinstance(fields, dict) and (version := fields.get("version")) != VERSION:
                raise ValueError(unknown_version(version, VERSION))
            batches.append(Batch.model_validate(fields))
            if batches[-1].name != path.stem:
                raise ValueError("name: is not that of the file")
        except FileNotFoundError:  # a live run has withdrawn it
            continue
        except ValidationError as error:
            raise InputError(f"batch {path}: {first_problem(error, Batch)}; {_ADVICE}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"batch {path}: {getattr(error, 'strerror', error)}; {_ADVICE}") from None
    return batches
