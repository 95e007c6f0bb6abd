"""Reports drift over long chains of the paper's skills, and draws each skill: `python -m clawfleet.training.report`.

The picture is simulated in small scenes, in which the body starts at the origin and faces -z.
"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import orjson
import typer
from PIL import Image, ImageDraw, ImageFont

from clawfleet.engine.motion.frames import heading, rest_joints
from clawfleet.engine.motion.manifest import BUNDLED, FUTURE, load_manifest
from clawfleet.engine.motion.solver import BatchedSolver
from clawfleet.engine.motion.weights import load_weights
from clawfleet.engine.tasks.houses.building import RISER, TREAD
from clawfleet.engine.world.body import posed_parts
from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.interface import StepResult
from clawfleet.engine.world.render.draw import draw_scene
from clawfleet.engine.world.scene import Part, Scene, SceneObject
from clawfleet.errors import InputError
from clawfleet.training.evaluation import (
    PAPER_AMOUNTS,
    Command,
    foot_slide,
    joint_mismatch,
    random_scripts,
    ratio_figures,
    ratios,
    roll_out,
)

_LENGTH = 100  # chunks in a chain
_HEEL = 0.065  # metres behind a standing pelvis
_WOOD, _CLOTH = (196, 160, 116), (178, 84, 72)
_FLOOR = Part("box", (0, -0.5, 0), (20, 1, 20), _WOOD)
_FAR_SEAT = Part("box", (20, 0, 20), (1, 1, 1), _CLOTH)  # a world needs a target, even one out of sight
_WIDTH, _HEIGHT, _CAPTION = 104, 190, 24  # pixels of one frame's tile, and of a strip's caption
_FRAMES = (0, 3, 5, 7, 9, 11, 14)  # those of a chunk that are drawn
_SIDE, _FRONT = (6.0, 0.5, 0.0), (0.0, 0.5, -6.0)  # from the body to the camera


def flat_scene() -> Scene:
    return _scene(_FLOOR)


def seat_scene(gap: float, height: float) -> Scene:
    """A seat `gap` metres behind the heels."""
    return _scene(_FLOOR, seat=_block(-_HEEL - gap - 0.6, -_HEEL - gap, 0, height, _CLOTH))


def stairs_scene(distance: float, risers: int, rise: float) -> Scene:
    """Stairs that begin `distance` ahead of the pelvis and go up, or down, by `rise` each to a landing."""
    edges = [-10, *(distance + TREAD * i for i in range(risers)), 20]
    return _scene(*(_block(edges[i], edges[i + 1], -4, i * rise, _WOOD) for i in range(risers + 1)))


def simulate(scene: Scene, rollout: np.ndarray) -> list[StepResult]:
    """Steps physics through each chunk of one script's world frames."""
    poses = rollout[:, :75].astype(np.float32)
    with closing(EmbeddedWorld(scene, "couch")) as world:
        world.reset(poses[0])
        return [world.step(chunk, render=False) for chunk in poses[1:].reshape(-1, FUTURE, 75)]


def _scene(*stage: Part, seat: Part = _FAR_SEAT) -> Scene:
    couch = SceneObject(name="couch", category="couch", parts=(seat,), position=(0, 0, 0))
    return Scene(scene_id="course", stage=stage, objects=(couch,))


def _block(near: float, far: float, bottom: float, top: float, color: tuple[int, int, int]) -> Part:
    return Part("box", (0, (top + bottom) / 2, -(near + far) / 2), (1, top - bottom, far - near), color)


def _write_picture(solver: BatchedSolver, seed: np.ndarray, path: Path) -> None:
    """Draws a strip of frames for each skill, from the second of two chunks."""
    walk: Command = "walk_forward", (0, 0.6, 0)
    stand: Command = "stand", ()
    sit: Command = "sit", (0.5,)
    seat = seat_scene(0.12, 0.42)
    strips: list[tuple] = [
        ("walk 0.6 m", [walk, walk], flat_scene(), _SIDE),
        ("step back 0.4 m", [("step_back", (0, -0.4))] * 2, flat_scene(), _SIDE),
        ("side step 0.4 m", [stand, ("side_walk", (0.4,))], flat_scene(), _FRONT),
        ("turn 90°", [stand, ("turn", (90,))], flat_scene(), _FRONT),
        ("climb up", [("step_climb_up", (0.28, 0.3))] * 2, stairs_scene(0.25, 5, RISER), _SIDE),
        ("climb down", [("step_climb_down", (0.2, 0.4))] * 2, stairs_scene(0.25, 5, -RISER), _SIDE),
        ("sit", [stand, sit], seat, _SIDE),
        ("stand", [sit, stand], seat, _SIDE),
    ]
    column, row = _WIDTH * len(_FRAMES) + 12, _HEIGHT + _CAPTION
    picture = Image.new("RGB", (2 * column - 12, len(strips) // 2 * row), "white")
    for index, (caption, script, scene, offset) in enumerate(strips):
        left, top = index % 2 * column, index // 2 * row
        ImageDraw.Draw(picture).text((left + 2, top + 4), caption, "black", ImageFont.load_default(15))
        results = simulate(scene, roll_out(solver, seed, [script])[0])
        before, after = (np.array(chunk.view.root) for chunk in results)
        for place, frame in enumerate(_FRAMES):
            target = before + (after - before) * (frame + 1) / 15
            target[1] = max(before[1], after[1]) - 0.15
            camera = Camera(eye=target + offset, target=target, width=2 * _WIDTH, height=2 * _HEIGHT, fov=11)
            tile = draw_scene(scene, camera, posed_parts(results[1].poses, frame))
            picture.paste(tile.reduce(2).crop((1, 0, _WIDTH - 1, _HEIGHT)), (left + place * _WIDTH, top + _CAPTION))
    try:
        picture.save(path, "PNG", optimize=True)
    except OSError as error:
        raise typer.BadParameter(f"{path}: {error.strerror}", param_hint="--picture") from None


def main(
    weights: Annotated[Path, typer.Option(help="A weight manifest.", show_default="bundled")] = BUNDLED,
    chains: Annotated[int, typer.Option(min=1, help=f"Chains of {_LENGTH} random skills.")] = 32,
    picture: Annotated[Path | None, typer.Option(dir_okay=False, help="Also draw every skill into this PNG.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print amounts, foot sliding and drift over long chains. `clawfleet bench skills` takes any set of skills."""
    try:
        loaded = load_weights(load_manifest(weights))
        for skill in PAPER_AMOUNTS:
            loaded.manifest.skill(skill)
        solver, scripts = BatchedSolver(loaded), random_scripts(0, chains, _LENGTH)
        if picture:
            _write_picture(solver, loaded.seed, picture)
        rollouts = roll_out(solver, loaded.seed, scripts)
        walks = roll_out(solver, loaded.seed, [[("walk_forward", (0, z, 0))] * _LENGTH for z in (0.2, 0.4, 0.6)])
    except (InputError, FloatingPointError) as error:
        raise typer.BadParameter(str(error), param_hint="--weights") from None

    rest = rest_joints(loaded.seed[-1])
    slide, mismatch = 1000 * foot_slide(rollouts, rest), 1000 * joint_mismatch(rollouts, rest)
    amounts = {name: ratio_figures(values) for name, values in ratios(scripts, rollouts, rest).items()}
    quality = {
        "foot_slide_mean_mm_per_frame": slide.mean(),
        "foot_slide_p99_mm_per_frame": np.percentile(slide, 99),
        "joint_mismatch_mean_mm": mismatch.mean(),
        "joint_mismatch_p99_mm": np.percentile(mismatch, 99),
        "walk_drift_degrees_per_100_chunks": max(abs(np.degrees(heading(walk)[-1])) for walk in walks),
    }
    if json:
        print(orjson.dumps({"achieved_over_commanded": amounts, **quality}, option=orjson.OPT_SERIALIZE_NUMPY).decode())
        return
    print(f"{'achieved over commanded':24} chunks   mean     sd    min    max")
    for name, row in amounts.items():
        print(f"{name:24} {row['chunks']:6}", *(f"{row[key]:6.3f}" for key in ("mean", "sd", "min", "max")))
    print("", *(f"{name:34} {value:5.1f}" for name, value in quality.items()), sep="\n")


if __name__ == "__main__":
    typer.run(main)
