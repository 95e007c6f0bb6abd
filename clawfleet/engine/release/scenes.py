"""Whether a scene dataset holds every file that some scenes need. Habitat would find out in the middle of a run."""

import os
from collections.abc import Iterable
from glob import glob
from pathlib import Path

from pydantic import BaseModel, Field

from clawfleet.engine.release.checksums import read_model
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.errors import InputError

_ADVICE = "if HSSD has moved, run `clawfleet prepare-hssd` again"


class _Folders(BaseModel):
    paths: dict[str, list[str]] = {}  # by the files' suffix


class _Dataset(BaseModel):
    stages: _Folders
    objects: _Folders


class _Instance(BaseModel):
    template_name: str


class _Scene(BaseModel):
    stage_instance: _Instance
    object_instances: list[_Instance] = []
    articulated_object_instances: list[object] = Field([], max_length=0)  # a studio would not follow their links


class _Template(BaseModel):
    render_asset: str
    collision_asset: str = ""


def check_scenes(setup: HabitatSetup, scene_ids: Iterable[str]) -> None:
    dataset = read_model(_Dataset, setup.dataset, "scene dataset")
    stages = _templates(setup.dataset.parent, dataset.stages, ".stage_config.json")
    objects = _templates(setup.dataset.parent, dataset.objects, ".object_config.json")
    for scene_id in sorted(set(scene_ids)):
        path = setup.scene_file(scene_id)
        scene = read_model(_Scene, path, "scene")
        for known, instances in (stages, [scene.stage_instance]), (objects, scene.object_instances):
            for instance in instances:
                if not (config := known.get(instance.template_name.rpartition("/")[2])):
                    raise InputError(f"scene {path}: the dataset has no template {instance.template_name}; {_ADVICE}")
                for field, asset in read_model(_Template, config, "template"):
                    if asset and not os.path.isfile(config.parent / asset):  # noqa: PTH113 (never raises)
                        raise InputError(f"template {config}: {field}: {asset} is missing; {_ADVICE}")


def _templates(root: Path, folders: _Folders, suffix: str) -> dict[str, Path]:
    """A listed path is a pattern for folders or for the files themselves."""
    places = [Path(place) for pattern in folders.paths.get(".json", []) for place in glob(pattern, root_dir=root)]  # noqa: PTH207
    files = [file for place in places for file in (root / place, *(root / place).glob(f"*{suffix}"))]
    return {file.name.removesuffix(suffix): file for file in files if file.name.endswith(suffix)}
