"""The request for one scene: the prompt's text around the frames."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clawfleet.engine.vlm.messages import Image, Request, join_texts
from clawfleet.errors import InputError
from clawfleet.react.sets import SceneSet
from clawfleet.react.spec import FRAME_TIMES, View
from clawfleet.utils.validation import read_text, user_path

BUILTIN_PROMPT = Path(__file__).with_name("choices") / "prompt.txt"
_FRAMES = "$frames"


@dataclass(frozen=True)
class ScenePrompt:
    before: str  # the same for every scene, so a provider can cache it
    after: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(_FRAMES.join([self.before, self.after]).encode()).hexdigest()

    def request(self, scenes: SceneSet, scene_id: str, views: Sequence[View]) -> Request:
        """It holds nothing of the scene but its frames."""
        parts: list[str | Image] = []
        for view in views:
            for seconds, png in zip(FRAME_TIMES, scenes.frames(scene_id, view), strict=True):
                parts += [f"\n{view}, {seconds:.2f} s:", Image(png)]
        return (self.before, *join_texts((*parts, *[f"\n{self.after}"] * bool(self.after))))


def read_prompt(file: str | Path | None = None) -> ScenePrompt:
    path = user_path(file or BUILTIN_PROMPT)
    before, *rest = (part.strip() for part in read_text(path, "prompt").split(_FRAMES))
    if len(rest) > 1:
        raise InputError(f"prompt {path}: {_FRAMES} is given {len(rest)} times; the frames go in one place")
    if not before:
        raise InputError(f"prompt {path}: has no text before the frames")
    return ScenePrompt(before + "\n", "".join(rest))
