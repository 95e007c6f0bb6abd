"""A small scene set whose every value is known: balls thrown at the observer."""

import numpy as np

from clawfleet.engine.world.camera import encode_png
from clawfleet.react.spec import CATCH, DODGE, FRAME_TIMES, NO_ACTION, SPEEDS, VIEWS, SetRecipe, frame_path
from tests.react.act.throws import ball, scene

POINT = (0.45, 0.0, -0.1)
# label, hazards, what it looks like
KINDS = [(CATCH, (), "ball"), (DODGE, ("sharp",), "ball"), (DODGE, (), "apple"), (NO_ACTION, ("hot",), "ball")]


def spec_and_layout(index, scene_id="x", family="thrown_object"):
    label, hazards, looks_like = KINDS[index % len(KINDS)]
    spec, layout = scene(ball(POINT if label != NO_ACTION else (0.45, 2.0, -0.1)), label=label)
    truth = {"impact_point_body": None} if label == NO_ACTION else {"time_to_strike": 0.55}
    changes = {
        "scene_id": scene_id,
        "task_family": family,
        "speed": SPEEDS[index // 2 % 4],
        "object": spec.object.model_copy(update={"hazards": hazards, "looks_like": looks_like}),
        "ground_truth": spec.ground_truth.model_copy(update=truth),
    }
    return spec.model_copy(update=changes), layout


def write_set(path, count=8):
    recipe = SetRecipe(count=count, width=64, families=("thrown_object", "bouncing_object"))
    path.mkdir()
    (path / "set.json").write_text(recipe.model_dump_json())
    for index in range(count):
        folder = path / recipe.scene_id(index)
        folder.mkdir()
        spec, layout = spec_and_layout(index, folder.name, recipe.family(index))
        (folder / "spec.json").write_text(spec.model_dump_json())
        (folder / "layout.json").write_text(layout.model_dump_json())
        for place, view in enumerate(VIEWS):
            for frame in range(len(FRAME_TIMES)):
                pixels = np.full((recipe.height, recipe.width, 3), (index % 256, 80 * place, 50 * frame), np.uint8)
                frame_path(folder, view, frame).write_bytes(encode_png(pixels))
    return path
