"""`react generate`: checks a recipe, and writes or completes its set and contact sheet.

With `--describe`, a model chooses the recipe's family, object and room from a sentence. It sets no physical value.
"""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from PIL import Image, ImageDraw
from pydantic import ValidationError

from clawfleet.engine.agent.parsers import after_thinking, extract_object
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import RequestContext
from clawfleet.engine.vlm.retry import PermitSource, RetryingClient
from clawfleet.errors import InputError
from clawfleet.react.scenes.compose import scene_files
from clawfleet.react.scenes.families import DEFINITIONS, suitable_objects
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import ROOMS
from clawfleet.react.scenes.simulation import scene_workers
from clawfleet.react.spec import FAMILIES, Family, SceneSet, SetRecipe, View, read_versioned
from clawfleet.utils.files import LOCK_FILE, atomic_dir, atomic_file, lock_folder, replace_json, write_synced
from clawfleet.utils.markup import printable
from clawfleet.utils.strict_model import describe_error
from clawfleet.utils.validation import user_path

_LEFTOVERS = {LOCK_FILE, ".set.json.draft"}  # what an interrupted start can leave in an empty folder


def generate_set(
    recipe: SetRecipe, output: str | Path, *, serial: bool = False, progress: Callable[[int, int], None] | None = None
) -> SceneSet:
    """Generates the scenes that `output` lacks. `progress` is called with the number that exist and the total."""
    check_recipe(recipe)
    scenes = SceneSet(user_path(output), recipe)
    _check_folder(scenes)  # before the lock leaves a file there
    with lock_folder(scenes.path, "another `clawfleet react generate` is writing there"):
        _check_folder(scenes)
        replace_json(scenes.path / "set.json", recipe.model_dump(mode="json"))
        missing = [index for index in range(recipe.count) if scenes.is_incomplete(recipe.scene_id(index))]
        done, report = recipe.count - len(missing), progress or (lambda done, count: None)
        report(done, recipe.count)
        with scene_workers(len(missing), serial) as pool:
            for scene_id, files in pool.map_unordered(partial(scene_files, recipe), missing):
                with atomic_dir(scenes.folder(scene_id), merge=True, last="spec.json") as draft:
                    for name, data in files.items():
                        write_synced(draft / name, data)
                done += 1
                report(done, recipe.count)
        _write_contact_sheet(scenes)
    return scenes


def recipe_fields(families: Sequence[str], name: str | None, room: str | None) -> dict[str, Any]:
    """A recipe's fields for the names that the user typed. With no family, it takes all that suit the object."""
    families = [_canonical_name(family, FAMILIES) for family in families]
    name, room = name and _canonical_name(name, OBJECTS), room and _canonical_name(room, ROOMS)
    suited = [family for family in FAMILIES if name in _object_names(family)]
    return {"families": families or suited or FAMILIES, "object": name, "room": room}


def _object_names(family: Family) -> list[str]:
    return [obj.name for obj in suitable_objects(family)]


def _canonical_name(typed: str, names: Iterable[str]) -> str:
    """The name that differs from `typed` only in case, spaces and punctuation, or else `typed` itself."""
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
        if recipe.object not in (names := _object_names(family)):
            raise InputError(f"object: the {recipe.object} does not suit {family}, which takes {', '.join(names)}")


def stored_recipe(output: str | Path) -> SetRecipe | None:
    """The recipe of the set in `output`, or None if the folder is new or empty."""
    path = user_path(output)
    if (path / "set.json").is_file():
        return read_versioned(path / "set.json", SetRecipe, "scene set")
    if path.is_dir() and any(entry.name not in _LEFTOVERS for entry in path.iterdir()):
        raise InputError(f"output {path}: is not empty, and holds no scene set; choose another folder")
    return None


def _check_folder(scenes: SceneSet) -> None:
    """Rejects a folder with another recipe. Only the count may grow, since a scene does not depend on it."""
    path = scenes.path
    for name, was in stored_recipe(path) or ():
        now = getattr(scenes.recipe, name)
        if now != was and not (name == "count" and now > was):
            raise InputError(
                f"output {path}: holds a set with {name} {was!r}, not {now!r}; give the same, or choose another folder"
            )


_SHEET_SCENES, _SHOT_WIDTH = 34, 240
_SHOTS: tuple[tuple[View, int], ...] = (("observer", 0), ("observer", 4), ("closeup", 4), ("overhead", 4))
_CAPTION, _GAP, _ACROSS = 16, 8, 2  # a caption's height and a gap's width in pixels, and scenes per row


def _write_contact_sheet(scenes: SceneSet) -> None:
    """One picture of the first scenes: the person's first and last frames, and the other cameras' last."""
    ids, width, height = scenes.ids[:_SHEET_SCENES], _SHOT_WIDTH, _SHOT_WIDTH * 9 // 16
    across, down = len(_SHOTS) * width + _GAP, height + _CAPTION
    sheet = Image.new("RGB", (min(len(ids), _ACROSS) * across - _GAP, -(-len(ids) // _ACROSS) * down), "white")
    for index, scene_id in enumerate(ids):
        spec, x, y = scenes.spec(scene_id), index % _ACROSS * across, index // _ACROSS * down
        caption = f"{scene_id}: {spec.object.name}, {spec.speed}, {spec.ground_truth.correct_action}"
        ImageDraw.Draw(sheet).text((x + 2, y + 2), caption, "black")
        for column, (view, frame) in enumerate(_SHOTS):
            shot = Image.open(io.BytesIO(scenes.frames(scene_id, view)[frame]))
            sheet.paste(shot.resize((width, height), Image.Resampling.LANCZOS), (x + column * width, y + _CAPTION))
    with atomic_file(scenes.path / "contact_sheet.png") as draft:
        sheet.save(draft, "PNG", compress_level=3)


_ATTEMPTS = 3
_MAX_CHARACTERS = 500

_PROMPT = """Choose the simulated scene that best matches a sentence about a sudden event.

The families of events, each with the objects that it takes:
{families}

The rooms: {rooms}

Answer with one JSON object, with names exactly as listed: {{"family": "...", "object": "...", "room": "..."}}
If no family fits the sentence, answer {{"family": null}}.

The sentence: {sentence}"""


def recipe_from_sentence(
    recipe: SetRecipe, sentence: str, model: ModelConfig, limiter: PermitSource, stored: SetRecipe | None
) -> SetRecipe:
    """Returns the recipe with the family, object and room that the model chooses for the sentence.

    If the folder has a `stored` recipe, its choice is reused and the model is not asked. Raises a `Fault` if the model
    cannot be reached.
    """
    sentence = " ".join(sentence.split())
    if not 0 < len(sentence) <= _MAX_CHARACTERS or not sentence.isprintable():
        raise InputError(f"--describe: expected a sentence of 1 to {_MAX_CHARACTERS} printable characters")
    if stored is None:
        return uvloop.run(_ask_model(recipe.model_copy(update={"sentence": sentence}), model, limiter))
    choice = {"families": stored.families, "object": stored.object, "room": stored.room}
    return recipe.model_copy(update=choice | {"sentence": sentence})


async def _ask_model(recipe: SetRecipe, model: ModelConfig, limiter: PermitSource) -> SetRecipe:
    families = "\n".join(
        f"- {family}: the object {definition.summary}. Objects: {', '.join(_object_names(family))}"
        for family, definition in DEFINITIONS.items()
    )
    prompt = _PROMPT.format(families=families, rooms=", ".join(ROOMS), sentence=recipe.sentence)
    client, correction = RetryingClient(model, limiter), ""
    try:
        for attempt in range(_ATTEMPTS):
            reply = await client.ask((prompt + correction,), RequestContext(stage="scene", attempt=attempt))
            found = extract_object(after_thinking(reply.text))
            if found and found.fields.get("family", "") is None:
                raise InputError(f"--describe: {model.model} found no family that fits; they are {', '.join(FAMILIES)}")
            try:
                return _apply_choice(recipe, found.fields if found else {})
            except InputError as error:
                problem = printable(str(error))
                correction = f"\n\nAn earlier answer was refused: {problem}"
    finally:
        await client.close()
    raise InputError(
        f"--describe: {model.model} made no valid choice in {_ATTEMPTS} answers; give --family, --object and --room "
        f"instead. The last was refused for: {problem}"
    )


def _apply_choice(recipe: SetRecipe, fields: dict[str, Any]) -> SetRecipe:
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
