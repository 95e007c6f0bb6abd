"""A scene set on disk: `set.json`, and a folder for each scene."""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from clawfleet.errors import InputError
from clawfleet.react.spec import (
    FAMILIES,
    FRAME_TIMES,
    VIEWS,
    Family,
    Spec,
    VersionedModel,
    View,
    frame_path,
    read_spec,
    read_versioned,
)
from clawfleet.utils.files import require_folder
from clawfleet.utils.validation import user_path


class SetRecipe(VersionedModel):
    """`set.json`: all that decides a set's bytes."""

    count: Annotated[int, Field(ge=1, le=1_000_000)] = 18 * len(FAMILIES)
    seed: Annotated[int, Field(ge=0)] = 0
    disguised_share: Annotated[float, Field(ge=0, le=1)] = 0.15
    width: Annotated[int, Field(ge=64, le=1920)] = 640  # of a frame, which is 16:9
    families: Annotated[tuple[Family, ...], Field(min_length=1)] = FAMILIES  # taken in turn
    object: str | None = None  # in every scene; None leaves it to the seed
    room: str | None = None
    sentence: str | None = None  # from which a model chose the three above

    @property
    def height(self) -> int:
        return self.width * 9 // 16

    def family(self, index: int) -> Family:
        return self.families[index % len(self.families)]

    def scene_id(self, index: int) -> str:
        return f"{index:05d}-{self.family(index)}"


@dataclass(frozen=True)
class SceneSet:
    """Specs and frames are read when asked for, so a large set takes no memory."""

    path: Path
    recipe: SetRecipe

    @property
    def ids(self) -> list[str]:
        return [self.recipe.scene_id(index) for index in range(self.recipe.count)]

    def folder(self, scene_id: str) -> Path:
        return self.path / scene_id

    def spec(self, scene_id: str) -> Spec:
        return read_spec(self.folder(scene_id))

    def specs(self) -> Iterator[Spec]:
        return map(self.spec, self.ids)

    def frames(self, scene_id: str, view: View) -> list[bytes]:
        """The PNGs, in the order of `FRAME_TIMES`."""
        try:
            return [frame_path(self.folder(scene_id), view, frame).read_bytes() for frame in range(len(FRAME_TIMES))]
        except OSError as error:
            raise InputError(f"frame {error.filename}: {error.strerror}; {_MEND}") from None

    def lacks(self, scene_id: str) -> bool:
        folder = self.folder(scene_id)
        frames = (frame_path(folder, view, frame) for view in VIEWS for frame in range(len(FRAME_TIMES)))
        return not all(path.is_file() for path in (folder / "spec.json", folder / "layout.json", *frames))

    def digest(self) -> str:
        """Equal for two sets of the same scenes at the same size, wherever they lie."""
        return deque(self.digests(), maxlen=1)[0]

    def digests(self) -> Iterator[str]:
        """Of the first scene, the first two, and so on: every digest that the set can have had as it grew."""
        digest = hashlib.sha256(str(self.recipe.width).encode())
        for spec in self.specs():
            digest.update(spec.model_dump_json().encode())
            yield digest.hexdigest()


_MEND = "run the same `clawfleet react generate` again to complete the set"


def read_set(path: str | Path) -> SceneSet:
    """A complete set."""
    path = require_folder(user_path(path), "scene set")
    if not (path / "set.json").is_file():
        raise InputError(f"scene set {path}: has no set.json; make one with `clawfleet react generate`")
    scenes = SceneSet(path, read_versioned(path / "set.json", SetRecipe, "scene set"))
    if missing := [scene_id for scene_id in scenes.ids if scenes.lacks(scene_id)]:
        raise InputError(
            f"scene set {path}: lacks {len(missing)} of {scenes.recipe.count} scenes, first {missing[0]}; {_MEND}"
        )
    return scenes
