"""What `--observe` adds to the ego image: depth, the body's own state and movement, and what it has bumped into.

None of it says where the body or the target is in the house.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clawfleet.engine.skeleton import GROUP_STEMS
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.world.camera import encode_png
from clawfleet.engine.world.interface import Contact, Proprioception, Senses, Spawn, StepResult, View

OBSERVATIONS = ("depth", "proprioception", "collisions")

_DEPTH_RANGE_M = 5.0
_DEPTH_NOTE = (
    "The last image is the depth map of the image before it. White is at your eyes, "
    f"and black is {_DEPTH_RANGE_M:g} m away or more."
)
_FEET = ("ankle", "foot")
_GROUND_M = 0.03  # how far above a foot's lowest contact another one still counts as the ground
_LIMBS = {"head": GROUP_STEMS["head"], "arm": GROUP_STEMS["hand_arm"], "leg": GROUP_STEMS["leg"]}


def with_senses(observe: Sequence[str], result: Spawn | StepResult, before: View | None) -> View:
    """The result's view, with the senses that `observe` names. `before` is the view before the step, if any."""
    senses = Senses(
        contacts=result.contacts,
        proprioception=_proprioception(result, before or result.view) if "proprioception" in observe else None,
        collisions=_collisions(result.contacts) if "collisions" in observe else None,
    )
    return replace(result.view, senses=senses)


def observation_text(view: View) -> str:
    """What a model is told beside the images. It starts with a blank line, and is empty without `--observe`."""
    lines = [_DEPTH_NOTE] if view.depth is not None else []
    if view.senses and (body := view.senses.proprioception):
        lines.append(
            f"Your pelvis is {body.pelvis_height_m:.2f} m above your lowest point. During the last action it moved "
            f"{_signed(body.forward_m, 'm forward', 'm back')}, {_signed(body.left_m, 'm left', 'm right')} and "
            f"{_signed(body.up_m, 'm up', 'm down')}, and turned "
            f"{_signed(body.turned_left_deg, 'degrees left', 'degrees right', 0)}."
        )
    if view.senses and (parts := view.senses.collisions) is not None:
        lines.append(f"Parts of your body that touched something other than the ground: {', '.join(parts) or 'none'}.")
    return "\n\n" + "\n".join(lines) if lines else ""


def observation_images(view: View) -> list[Image]:
    """The ego image, followed by the depth map if there is one."""
    images = [Image(view.png or b"")]
    if view.depth is not None:
        grey = np.rint(255 * (1 - np.clip(view.depth / _DEPTH_RANGE_M, 0, 1))).astype(np.uint8)
        images.append(Image(encode_png(np.repeat(grey[..., None], 3, axis=2))))
    return images


def _signed(value: float, positive: str, negative: str, digits: int = 2) -> str:
    return f"{abs(value):.{digits}f} {negative if round(value, digits) < 0 else positive}"


def _proprioception(result: Spawn | StepResult, before: View) -> Proprioception:
    view = result.view
    x, up, z = np.subtract(view.root, before.root).tolist()
    sin, cos = math.sin(before.heading), math.cos(before.heading)
    return Proprioception(
        pelvis_height_m=view.root[1] - float(view.body_points[1:, 1].min()),
        forward_m=x * sin + z * cos,
        left_m=x * cos - z * sin,
        up_m=up,
        turned_left_deg=math.degrees(math.remainder(view.heading - before.heading, math.tau)),
        joint_rotations=result.poses.body_pose[-1].copy(),
    )


def _collisions(contacts: Sequence[Contact]) -> tuple[str, ...]:
    """Unlike the paper's collision rate, this ignores the feet's contact with stairs and with other storeys' floors."""
    ground: dict[tuple[int, str], float] = {}  # by frame and leg
    of_feet = [each for each in contacts if each.part.endswith(_FEET) and not each.dynamic]
    for each in of_feet:
        key = each.frame, _limb(each.part)
        ground[key] = min(each.height, ground.get(key, math.inf))
    support = {each for each in of_feet if each.height - ground[each.frame, _limb(each.part)] <= _GROUND_M}
    return tuple(sorted({_limb(each.part) for each in contacts if each not in support}))


def _limb(link: str) -> str:
    limb = next((name for name, stems in _LIMBS.items() if any(stem in link for stem in stems)), "torso")
    return f"{link.partition('_')[0]} {limb}" if limb in ("arm", "leg") else limb
