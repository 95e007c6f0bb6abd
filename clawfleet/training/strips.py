"""A picture of every skill, as the simulated body performs it."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from clawfleet.engine.tasks.floorplan import RISER
from clawfleet.engine.world.body import posed_parts
from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.render.draw import draw_scene
from clawfleet.training.courses import flat, flight, play, seat_behind
from clawfleet.training.rollout import Command, Solver, roll_out

_WIDTH, _HEIGHT, _CAPTION = 104, 190, 24
_FRAMES = (0, 3, 5, 7, 9, 11, 14)
_SIDE, _FRONT = (6.0, 0.5, 0.0), (0.0, 0.5, -6.0)  # from the body to the camera


def draw_strips(solver: Solver, seed: np.ndarray) -> Image.Image:
    """One strip a skill: the second of two chunks."""
    walk: Command = "walk_forward", (0, 0.6, 0)
    stand: Command = "stand", ()
    sit: Command = "sit", (0.5,)
    seat = seat_behind(0.12, 0.42)
    strips: list[tuple] = [
        ("walk 0.6 m", [walk, walk], flat(), _SIDE),
        ("step back 0.4 m", [("step_back", (0, -0.4))] * 2, flat(), _SIDE),
        ("side step 0.4 m", [stand, ("side_walk", (0.4,))], flat(), _FRONT),
        ("turn 90°", [stand, ("turn", (90,))], flat(), _FRONT),
        ("climb up", [("step_climb_up", (0.28, 0.3))] * 2, flight(0.25, 5, RISER), _SIDE),
        ("climb down", [("step_climb_down", (0.2, 0.4))] * 2, flight(0.25, 5, -RISER), _SIDE),
        ("sit", [stand, sit], seat, _SIDE),
        ("stand", [sit, stand], seat, _SIDE),
    ]
    column, row = _WIDTH * len(_FRAMES) + 12, _HEIGHT + _CAPTION
    picture = Image.new("RGB", (2 * column - 12, len(strips) // 2 * row), "white")
    for index, (caption, script, scene, offset) in enumerate(strips):
        left, top = index % 2 * column, index // 2 * row
        ImageDraw.Draw(picture).text((left + 2, top + 4), caption, "black", ImageFont.load_default(15))
        played = play(scene, roll_out(solver, seed, [script])[0])
        before, after = (np.array(chunk.view.root) for chunk in played)
        for place, frame in enumerate(_FRAMES):
            target = before + (after - before) * (frame + 1) / 15
            target[1] = max(before[1], after[1]) - 0.15
            camera = Camera(eye=target + offset, target=target, width=2 * _WIDTH, height=2 * _HEIGHT, fov=11)
            tile = draw_scene(scene, camera, posed_parts(played[1].poses, frame))
            picture.paste(tile.reduce(2).crop((1, 0, _WIDTH - 1, _HEIGHT)), (left + place * _WIDTH, top + _CAPTION))
    return picture
