"""A model's choice of family, object and room for a sentence. It sets no physical value."""

from typing import Any

import uvloop
from pydantic import ValidationError

from clawfleet.analysis.markup import printable
from clawfleet.engine.agent.extraction import after_thinking, extract_object
from clawfleet.engine.form import first_problem
from clawfleet.engine.vlm.client import Client
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Occasion
from clawfleet.errors import InputError
from clawfleet.react.scenes.families.table import KINDS, pool
from clawfleet.react.scenes.generate import check_recipe, narrowed
from clawfleet.react.scenes.rooms import ROOMS
from clawfleet.react.sets import Recipe
from clawfleet.react.spec import FAMILIES
from clawfleet.runs.gate import RunGate

ATTEMPTS = 3
MOST_CHARACTERS = 500

_PROMPT = """Choose the simulated scene that best matches a sentence about a sudden event.

The families of events, each with the objects that it takes:
{families}

The rooms: {rooms}

Answer with one JSON object, with names exactly as listed: {{"family": "...", "object": "...", "room": "..."}}
If no family fits the sentence, answer {{"family": null}}.

The sentence: {sentence}"""


def described(recipe: Recipe, sentence: str, model: ModelConfig, stored: Recipe | None = None) -> Recipe:
    """The recipe, narrowed to the choice. A `stored` recipe for the same sentence answers in the model's place.

    Raises a Fault if the model cannot be reached.
    """
    sentence = " ".join(sentence.split())
    if not 0 < len(sentence) <= MOST_CHARACTERS or not sentence.isprintable():
        raise InputError(f"--describe: expected a sentence of 1 to {MOST_CHARACTERS} printable characters")
    if stored is None:
        return uvloop.run(_choose(recipe.model_copy(update={"sentence": sentence}), model))
    choice = {"families": stored.families, "object": stored.object, "room": stored.room}
    return recipe.model_copy(update=choice | {"sentence": sentence})


async def _choose(recipe: Recipe, model: ModelConfig) -> Recipe:
    families = "\n".join(
        f"- {family}: the object {KINDS[family].summary}. Objects: {', '.join(thing.name for thing in pool(family))}"
        for family in FAMILIES
    )
    prompt = _PROMPT.format(families=families, rooms=", ".join(ROOMS), sentence=recipe.sentence)
    client, correction = Client(model, RunGate(model)), ""
    try:
        for attempt in range(ATTEMPTS):
            reply = await client.ask((prompt + correction,), Occasion(stage="scene", attempt=attempt))
            found = extract_object(after_thinking(reply.text))
            if found and found.fields.get("family", "") is None:
                raise InputError(f"--describe: {model.model} found no family that fits; they are {', '.join(FAMILIES)}")
            try:
                return _checked(recipe, found.fields if found else {})
            except InputError as error:
                problem = printable(str(error))
                correction = f"\n\nAn earlier answer was refused: {problem}"
    finally:
        await client.close()
    raise InputError(
        f"--describe: {model.model} made no valid choice in {ATTEMPTS} answers; give --family, --object and --room "
        f"instead. The last was refused for: {problem}"
    )


def _checked(recipe: Recipe, fields: dict[str, Any]) -> Recipe:
    names = [fields.get(key) for key in ("family", "object", "room")]
    if not all(isinstance(name, str) and len(name) < 80 for name in names):
        raise InputError('expected a JSON object with a name each for "family", "object" and "room"')
    family, name, room = map(str, names)
    try:
        chosen = Recipe.model_validate(recipe.model_dump() | narrowed([family], name, room))
    except ValidationError as error:
        raise InputError(first_problem(error, Recipe)) from None
    check_recipe(chosen)
    return chosen
