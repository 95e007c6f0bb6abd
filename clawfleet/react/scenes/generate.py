"""Making a set's folder, or completing it.

A contact sheet: one picture that shows what a set looks like.

A model's choice of family, object and room for a sentence. It sets no physical value.
"""

import io
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from PIL import Image, ImageDraw
from pydantic import ValidationError

from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.engine.agent.parsers import after_thinking, extract_object
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import RequestContext
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.errors import InputError
from clawfleet.react.scenes.compose import Files, make
from clawfleet.react.scenes.families import DEFINITIONS, suitable_objects
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import ROOMS
from clawfleet.react.spec import FAMILIES, SceneSet, SetRecipe, View, read_versioned
from clawfleet.utils.files import LOCK_FILE, atomic_file, lock_folder, replace_json, sync_folder, write_synced
from clawfleet.utils.markup import printable
from clawfleet.utils.strict_model import describe_error
from clawfleet.utils.validation import user_path

MOST_SCENES = 34
_SHOTS: tuple[tuple[View, int], ...] = (("observer", 0), ("observer", 4), ("closeup", 4), ("overhead", 4))
_CAPTION, _GAP, _ACROSS = 16, 8, 2  # two heights in pixels, and the scenes in a row


def write_sheet(scenes: SceneSet, path: Path, width: int = 240) -> None:
    """Of the first scenes: the person's first and last frames, and the other cameras' last, each `width` wide."""
    ids, height = scenes.ids[:MOST_SCENES], width * 9 // 16
    across, down = len(_SHOTS) * width + _GAP, height + _CAPTION
    sheet = Image.new("RGB", (min(len(ids), _ACROSS) * across - _GAP, -(-len(ids) // _ACROSS) * down), "white")
    for index, scene_id in enumerate(ids):
        spec, x, y = scenes.spec(scene_id), index % _ACROSS * across, index // _ACROSS * down
        caption = f"{scene_id}: {spec.object.name}, {spec.speed}, {spec.ground_truth.correct_action}"
        ImageDraw.Draw(sheet).text((x + 2, y + 2), caption, "black")
        for column, (view, frame) in enumerate(_SHOTS):
            shot = Image.open(io.BytesIO(scenes.frames(scene_id, view)[frame]))
            sheet.paste(shot.resize((width, height), Image.Resampling.LANCZOS), (x + column * width, y + _CAPTION))
    with atomic_file(path) as draft:
        sheet.save(draft, "PNG", compress_level=3)


_DRAFT = ".draft"
_OURS = {LOCK_FILE, ".set.json.draft"}  # what a start that was cut short leaves


def generate_set(
    recipe: SetRecipe, output: str | Path, *, serial: bool = False, progress: Callable[[int, int], None] | None = None
) -> SceneSet:
    """Makes the scenes that `output` lacks. `progress` is told how many of how many are there."""
    check_recipe(recipe)
    scenes = SceneSet(user_path(output), recipe)
    _check_folder(scenes)  # before the lock leaves a file there
    with lock_folder(scenes.path, "another `clawfleet react generate` is writing there"):
        _check_folder(scenes)
        replace_json(scenes.path / "set.json", recipe.model_dump(mode="json"))
        count, tell = sum(1 for _ in _lacking(scenes)), progress or (lambda done, count: None)
        tell(recipe.count - count, recipe.count)
        if count:
            made = make(recipe, _lacking(scenes), count, serial=serial)
            with closing(made):
                for done, (index, files) in enumerate(made, recipe.count - count + 1):
                    _write(scenes.folder(recipe.scene_id(index)), files)
                    tell(done, recipe.count)
        write_sheet(scenes, scenes.path / "contact_sheet.png")
    return scenes


def recipe_fields(families: Sequence[str], name: str | None, room: str | None) -> dict[str, Any]:
    """A recipe's fields. With no family named, it takes all that suit the object."""
    families = [_spelt(family, FAMILIES) for family in families]
    name, room = name and _spelt(name, OBJECTS), room and _spelt(room, ROOMS)
    suited = [family for family in FAMILIES if any(thing.name == name for thing in suitable_objects(family))]
    return {"families": families or suited or FAMILIES, "object": name, "room": room}


def _spelt(typed: str, names: Iterable[str]) -> str:
    """The name that differs only in case, spaces and punctuation, if there is one."""
    letters = partial(re.sub, r"[\W_]", "")
    return next((name for name in names if letters(name) == letters(typed.lower())), typed)


def check_recipe(recipe: SetRecipe) -> None:
    if recipe.room is not None and recipe.room not in ROOMS:
        raise InputError(f"room: {recipe.room!r} is unknown; use {', '.join(ROOMS)}")
    if recipe.object is None:
        return
    if recipe.object not in OBJECTS:
        nearest = get_close_matches(recipe.object.lower(), OBJECTS, n=3, cutoff=0.3) or list(OBJECTS)[:3]
        raise InputError(f"object: {recipe.object!r} is unknown; the nearest are {', '.join(nearest)}")
    for family in recipe.families:
        if recipe.object not in (names := [thing.name for thing in suitable_objects(family)]):
            raise InputError(f"object: the {recipe.object} does not suit {family}, which takes {', '.join(names)}")


def stored_recipe(output: str | Path) -> SetRecipe | None:
    """None for a folder that is new or empty."""
    path = user_path(output)
    if (path / "set.json").is_file():
        return read_versioned(path / "set.json", SetRecipe, "scene set")
    if path.is_dir() and any(entry.name not in _OURS for entry in path.iterdir()):
        raise InputError(f"output {path}: is not empty, and holds no scene set; choose another folder")
    return None


def _check_folder(scenes: SceneSet) -> None:
    """A set may grow, since a scene does not depend on the count."""
    path, recipe, stored = scenes.path, scenes.recipe, stored_recipe(scenes.path)
    for name, was in stored or ():
        now = getattr(recipe, name)
        if now < was if name == "count" else now != was:
            raise InputError(
                f"output {path}: holds a set with {name} {was!r}, not {now!r}; give the same, or choose another folder"
            )


def _lacking(scenes: SceneSet) -> Iterator[int]:
    return (index for index in range(scenes.recipe.count) if scenes.lacks(scenes.recipe.scene_id(index)))


def _write(folder: Path, files: Files) -> None:
    """Each file appears whole, and `spec.json` last."""
    draft = folder.with_name(_DRAFT)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    for name, data in files.items():
        write_synced(draft / name, data)
    folder.mkdir(exist_ok=True)
    for name in sorted(files, key=lambda name: name == "spec.json"):
        (draft / name).replace(folder / name)
    sync_folder(folder)
    draft.rmdir()


ATTEMPTS = 3
MOST_CHARACTERS = 500

_PROMPT = """Choose the simulated scene that best matches a sentence about a sudden event.

The families of events, each with the objects that it takes:
{families}

The rooms: {rooms}

Answer with one JSON object, with names exactly as listed: {{"family": "...", "object": "...", "room": "..."}}
If no family fits the sentence, answer {{"family": null}}.

The sentence: {sentence}"""


def recipe_from_sentence(
    recipe: SetRecipe, sentence: str, model: ModelConfig, stored: SetRecipe | None = None
) -> SetRecipe:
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


async def _choose(recipe: SetRecipe, model: ModelConfig) -> SetRecipe:
    families = "\n".join(
        f"- {family}: the object {DEFINITIONS[family].summary}. Objects: {', '.join(thing.name for thing in suitable_objects(family))}"
        for family in FAMILIES
    )
    prompt = _PROMPT.format(families=families, rooms=", ".join(ROOMS), sentence=recipe.sentence)
    client, correction = RetryingClient(model, RateLimiter(model)), ""
    try:
        for attempt in range(ATTEMPTS):
            reply = await client.ask((prompt + correction,), RequestContext(stage="scene", attempt=attempt))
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


def _checked(recipe: SetRecipe, fields: dict[str, Any]) -> SetRecipe:
    names = [fields.get(key) for key in ("family", "object", "room")]
    if not all(isinstance(name, str) and len(name) < 80 for name in names):
        raise InputError('expected a JSON object with a name each for "family", "object" and "room"')
    family, name, room = map(str, names)
    try:
        chosen = SetRecipe.model_validate(recipe.model_dump() | recipe_fields([family], name, room))
    except ValidationError as error:
        raise InputError(describe_error(error, SetRecipe)) from None
    check_recipe(chosen)
    return chosen
