"""The prompt that shows a model a scene, and the plan that it answers with: a walk and hand keyframes.

A plan is in metres, in seconds from the freeze, and in the body frame: x forward, y left and z up, from the chest of
the standing body. That frame travels with the walk, and does not sink when the knees bend.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from clawfleet.engine.agent.parsers import after_thinking, extract_object
from clawfleet.engine.vlm.messages import Image, Request, join_texts
from clawfleet.errors import InputError
from clawfleet.react.spec import FRAME_TIMES, SceneSet, View
from clawfleet.utils.validation import read_text, user_path

BUILTIN_PROMPT = Path(__file__).with_name("choices") / "prompt.txt"
MAX_KEYFRAMES = 100
REST_LEFT, REST_RIGHT = (0.05, 0.24, -0.48), (0.05, -0.24, -0.48)  # where the hands hang at rest
_FRAMES_MARKER = "$frames"


@dataclass(frozen=True)
class ScenePrompt:
    """The text that goes before and after a scene's frames."""

    before: str  # the same for every scene, so a provider can cache it
    after: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(_FRAMES_MARKER.join([self.before, self.after]).encode()).hexdigest()

    def request(self, scenes: SceneSet, scene_id: str, views: Sequence[View]) -> Request:
        """Builds the request for a scene. It reveals nothing about the scene except its frames."""
        parts: list[str | Image] = []
        for view in views:
            for seconds, png in zip(FRAME_TIMES, scenes.frames(scene_id, view), strict=True):
                parts += [f"\n{view}, {seconds:.2f} s:", Image(png)]
        if self.after:
            parts.append(f"\n{self.after}")
        return (self.before, *join_texts(tuple(parts)))


def read_prompt(file: str | Path | None = None) -> ScenePrompt:
    path = user_path(file or BUILTIN_PROMPT)
    before, *rest = (part.strip() for part in read_text(path, "prompt").split(_FRAMES_MARKER))
    if len(rest) > 1:
        raise InputError(f"prompt {path}: {_FRAMES_MARKER} is given {len(rest)} times; the frames go in one place")
    if not before:
        raise InputError(f"prompt {path}: has no text before the frames")
    return ScenePrompt(before + "\n", "".join(rest))


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Number = Annotated[float, BeforeValidator(_reject_bool), Field(ge=-1000, le=1000)]
Seconds = Annotated[Number, Field(ge=0)]
Triple = tuple[Number, Number, Number]


class _ModelOutput(BaseModel):
    """Ignores unknown keys, which would be an error in a user's file."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Keyframe(_ModelOutput):
    t: Seconds
    left_hand: Triple
    right_hand: Triple
    knee_bend: Number = 0.0  # 0 is upright and 1 a full crouch


class Plan(_ModelOutput):
    """The movement as the model asked for it, which may be more than a body can do."""

    object_identified: str = ""
    intent: str = ""
    confidence: float | None = None
    walking_cmd: Triple  # forward and leftward in m/s, and a turn to the left in rad/s
    walking_duration: Seconds
    keyframes: Annotated[tuple[Keyframe, ...], Field(max_length=MAX_KEYFRAMES)]  # sorted; with none the hands rest

    @field_validator("object_identified", "intent", mode="before")
    @classmethod
    def _text_or_empty(cls, value: Any) -> str:
        return value.encode(errors="replace").decode() if isinstance(value, str) else ""

    @field_validator("confidence", mode="before")
    @classmethod
    def _probability_or_none(cls, value: Any) -> float | None:
        return value if type(value) in (int, float) and 0 <= value <= 1 else None

    @field_validator("keyframes")
    @classmethod
    def _sorted_by_time(cls, keyframes: tuple[Keyframe, ...]) -> tuple[Keyframe, ...]:
        return tuple(sorted(keyframes, key=lambda keyframe: keyframe.t))

    def walked(self, t: float = math.inf) -> tuple[np.ndarray, float]:
        """The chest's position at time `t`, in the body frame of the freeze, and the angle turned by then."""
        forward, leftward, turning = self.walking_cmd
        seconds = min(t, self.walking_duration)
        yaw = turning * seconds
        chord = complex(forward, leftward) * seconds * np.sinc(yaw / math.tau) * np.exp(0.5j * yaw)  # of the arc
        return np.array([chord.real, chord.imag, 0.0]), yaw

    def hands(self) -> np.ndarray:
        """(keyframes, 2, 3): the left and right hand, carried by the walk, in the body frame of the freeze."""
        rows = []
        keyframes = self.keyframes or [Keyframe(t=self.walking_duration, left_hand=REST_LEFT, right_hand=REST_RIGHT)]
        for keyframe in keyframes:
            chest, yaw = self.walked(keyframe.t)
            cos, sin = math.cos(yaw), math.sin(yaw)
            turn = np.array([[cos, sin, 0.0], [-sin, cos, 0.0], [0.0, 0.0, 1.0]])
            rows.append(chest + np.array([keyframe.left_hand, keyframe.right_hand]) @ turn)
        return np.array(rows)


STAND_STILL = Plan(walking_cmd=(0, 0, 0), walking_duration=0, keyframes=())


class Unparseable(ValueError):
    """A reply holds no valid plan. The message says why."""


def parse_plan(text: str) -> Plan:
    if not (found := extract_object(after_thinking(text))):
        raise Unparseable("no JSON object")
    if found.inner:
        raise Unparseable("broken JSON")
    try:
        return Plan.model_validate(found.fields)
    except ValidationError as error:
        problem = error.errors()[0]  # in pydantic's words, not `describe_error`'s: this text is stored with the scores
        raise Unparseable(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
