"""Reading the release's dataset: its episodes and their goals, and the files that each scene is made of."""

import gzip
import hashlib
import json
import math
import re
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from glob import glob
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from scipy.spatial.transform import Rotation

from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.config import GoalObject, HabitatSetup
from clawfleet.engine.world.scene import Vec3
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import describe_error, read_model

_ADVICE = "if HSSD has moved, run `clawfleet prepare-hssd` again"
MAX_SHARD_BYTES = 256 << 20  # unpacked; the release's largest has 4 MiB

FolderName = Annotated[str, Field(pattern=r"^[\w.-]{1,80}$")]  # becomes part of a folder's name


class _ShardModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _ShardGoal(_ShardModel):
    object_name: str
    position: Vec3

    @property
    def template(self) -> str:
        return self.object_name.strip().partition(":")[0].rstrip("_")


class _ShardInfo(_ShardModel):
    geodesic_distance: float | None = None


def _scene_name(value: Any) -> Any:
    return re.sub(r".*/|(\.glb)?(\.scene_instance\.json)?$", "", value) if isinstance(value, str) else value


class _ShardEpisode(_ShardModel):
    scene_id: Annotated[FolderName, BeforeValidator(_scene_name)]
    episode_id: FolderName
    object_category: FolderName
    start_position: Vec3
    start_rotation: tuple[float, float, float, float]
    init_offset: Vec3 | None = None
    init_yaw: float | None = None
    info: _ShardInfo = _ShardInfo()

    def episode(self) -> Episode:
        x, _, z = self.start_position
        return Episode(
            scene_id=self.scene_id,
            episode_id=self.episode_id,
            object_category=self.object_category,
            init_offset=self.init_offset or (-x, z, 0.0),
            init_yaw=self._start_yaw() if self.init_yaw is None else self.init_yaw,
            geodesic_distance=self.info.geodesic_distance,
        )

    def _start_yaw(self) -> float:
        x, _, z = Rotation.from_quat(self.start_rotation).apply((0, 0, -1))
        return 180 - -math.degrees(math.atan2(x, z)) % 360


class _Shard(_ShardModel):
    episodes: list[_ShardEpisode]
    goals_by_category: dict[str, list[_ShardGoal]]


@dataclass(frozen=True)
class ReleaseSplit:
    episodes: list[Episode]  # by shard name, then as each shard lists them
    goals: dict[tuple[str, str], tuple[GoalObject, ...]]  # by scene and category


def load_split(folder: Path) -> ReleaseSplit:
    """Reads the gzipped shards in `folder/content/`."""
    episodes: dict[tuple[str, str], Episode] = {}
    goals = {}
    for path in sorted((folder / "content").glob("*.json.gz")):
        try:
            shard = _read_shard(path)
            for index, row in enumerate(shard.episodes):
                scene, category = row.scene_id, row.object_category
                if (scene, row.episode_id) in episodes:
                    raise ValueError(f"episodes.{index}: scene {scene} already has an episode {row.episode_id}")
                listed = shard.goals_by_category.get(f"{scene}_{category}", [])
                goals[scene, category] = tuple(GoalObject(g.template, g.position) for g in listed if g.template)
                if not goals[scene, category]:
                    raise ValueError(f"goals_by_category.{scene}_{category}: no goal, but episodes.{index} needs one")
                episodes[scene, row.episode_id] = row.episode()
        except ValidationError as error:
            raise InputError(f"episode shard {path}: {describe_error(error)}") from None
        except (OSError, EOFError, zlib.error, ValueError) as error:
            raise InputError(f"episode shard {path}: {error}") from None
    if not episodes:
        raise InputError(f"split {folder}: no episodes in content/*.json.gz")
    return ReleaseSplit(list(episodes.values()), goals)


def _read_shard(path: Path) -> _Shard:
    with gzip.open(path) as file:
        data = file.read(MAX_SHARD_BYTES + 1)
    if len(data) > MAX_SHARD_BYTES:
        raise ValueError(f"unpacks to more than the limit of {MAX_SHARD_BYTES >> 20} MiB")
    return _Shard.model_validate(json.loads(data))


class _SearchPaths(BaseModel):
    paths: dict[str, list[str]] = {}  # by the files' suffix


class _DatasetConfig(BaseModel):
    stages: _SearchPaths
    objects: _SearchPaths


class _SceneInstance(BaseModel):
    template_name: str


class _SceneConfig(BaseModel):
    stage_instance: _SceneInstance
    object_instances: list[_SceneInstance] = []
    articulated_object_instances: list[object] = Field([], max_length=0)  # a renderer would not copy their links


class _TemplateConfig(BaseModel):
    render_asset: str
    collision_asset: str = ""


@dataclass(frozen=True)
class SceneFiles:
    digest: str  # of the scene's file, its templates' files, and its meshes' sizes
    mesh_bytes: int


def read_scenes(setup: HabitatSetup, scene_ids: Iterable[str], needed: Collection[str]) -> dict[str, SceneFiles]:
    """Checks each scene's files now, since Habitat would miss one only in the middle of a run.

    A scene that lacks a file is an error if it is `needed`, and is otherwise left out.
    """
    dataset = read_model(_DatasetConfig, setup.dataset, "scene dataset")
    stages = _find_templates(setup.dataset.parent, dataset.stages, ".stage_config.json")
    objects = _find_templates(setup.dataset.parent, dataset.objects, ".object_config.json")
    found = {}
    for scene_id in sorted(set(scene_ids)):
        try:
            found[scene_id] = _read_scene(setup.scene_file(scene_id), stages, objects)
        except InputError:
            if scene_id in needed:
                raise
    return found


def _read_scene(path: Path, stages: dict[str, Path], objects: dict[str, Path]) -> SceneFiles:
    scene = read_model(_SceneConfig, path, "scene")
    digest, sizes = hashlib.sha256(path.read_bytes()), {}
    for known, instances in (stages, [scene.stage_instance]), (objects, scene.object_instances):
        for instance in instances:
            if not (config := known.get(instance.template_name.rpartition("/")[2])):
                raise InputError(f"scene {path}: the dataset has no template {instance.template_name}; {_ADVICE}")
            template = read_model(_TemplateConfig, config, "template")
            digest.update(config.read_bytes())
            for field, asset in filter(itemgetter(1), template):
                try:
                    sizes[asset] = (config.parent / asset).stat().st_size
                except (OSError, ValueError):
                    raise InputError(f"template {config}: {field}: {asset} is missing; {_ADVICE}") from None
    digest.update(repr(sizes).encode())
    return SceneFiles(digest.hexdigest(), sum(sizes.values()))


def _find_templates(root: Path, folders: _SearchPaths, suffix: str) -> dict[str, Path]:
    """The config files by template name. Each listed path is a glob pattern, for folders or for the files."""
    places = [Path(place) for pattern in folders.paths.get(".json", []) for place in glob(pattern, root_dir=root)]  # noqa: PTH207
    files = [file for place in places for file in (root / place, *(root / place).glob(f"*{suffix}"))]
    return {file.name.removesuffix(suffix): file for file in files if file.name.endswith(suffix)}
