"""What a model's tokens cost."""

from typing import Annotated

from pydantic import Field

from clawfleet.engine.form import Form

PerMillion = Annotated[float, Field(ge=0, le=1e6)]


class Price(Form):
    """US dollars for a million tokens."""

    input: PerMillion
    output: PerMillion
