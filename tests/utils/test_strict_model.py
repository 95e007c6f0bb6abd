import re
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

import clawfleet
from clawfleet.utils.strict_model import StrictModel, validated


class Leg(StrictModel):
    length: Annotated[float, Field(gt=0, le=2)]


class Table(StrictModel):
    name: str | tuple[str, ...] = ""
    top: Leg | None = None
    legs: tuple[Leg, ...] = ()
    spares: dict[str, Leg] | None = None


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ([], "expected an object"),
        ({"name": 3}, "name: expected a valid string"),
        ({"top": {}}, "top.length: required, but missing"),
        ({"top": 1}, "top: expected an object"),
        ({"top": {"length": True}}, "top.length: expected a number"),
        ({"legs": [{"length": 1}, {"length": 3}]}, "legs.1.length: expected at most 2"),
        ({"legs": [{"lenght": 1}]}, "legs.0: unknown key 'lenght'; did you mean 'length'?"),
        ({"spares": {"a\nb": {"length": 0}}}, "spares.'a\\nb'.length: expected more than 0"),
        ({"spares": {"a": {"length": 1, "zzz": 1}}}, "spares.a: unknown key 'zzz'; use length"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_cause(fields, problem):
    with pytest.raises(clawfleet.InputError) as caught:
        validated(Table, fields, "table t.json")
    assert str(caught.value) == f"table t.json: {problem}"


def test_nothing_else_words_pydantics_errors():
    package = Path(clawfleet.__file__).parent
    wording = [path for path in package.rglob("*.py") if re.search(r"\.errors\(\)", path.read_text())]
    assert sorted(wording) == [package / "react/plan.py", package / "utils/strict_model.py"]
