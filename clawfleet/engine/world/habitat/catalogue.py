"""The dataset's templates, read once for all the scenes that a process loads."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.world.habitat.library import habitat_sim
from clawfleet.engine.world.habitat.physics_dataset import PhysicsDataset
from clawfleet.engine.world.habitat.setup import HabitatSetup


def read_dataset(setup: HabitatSetup) -> Any:
    """A `MetadataMediator`. The simulators that share one must all render, or all not."""
    mediator = habitat_sim.metadata.MetadataMediator()
    mediator.active_dataset = str(setup.dataset)
    return mediator


class Catalogue:
    def __init__(self, setup: HabitatSetup) -> None:
        self._setup, self._mediator = setup, read_dataset(setup)
        self._objects = sorted(self._mediator.object_template_manager.get_template_handles())
        self._stages = sorted(self._mediator.stage_template_manager.get_template_handles())

    @contextmanager
    def for_studio(self, scene_id: str) -> Iterator[Any]:
        """The mediator, in which the scene's templates are registered for a while under the names that it uses.

        Habitat finds such a name at once, whereas its searches among HSSD's 14,537 paths take seconds for each scene.
        """
        templates, (_, objects) = self._mediator.object_template_manager, self._configs(scene_id)
        # Any other name would give the objects different handles.
        names = [
            name for name, path in objects.items() if path.name == f"{name}.object_config.json" and "." not in name
        ]
        for name in names:
            templates.register_template(templates.get_template_by_handle(str(objects[name])), name)
        try:
            yield self._mediator
        finally:
            for name in names:
                templates.remove_template_by_handle(name)

    def for_physics(self, scene_id: str) -> HabitatSetup:
        """The same set-up, with a dataset that holds only what this scene's physics needs."""
        dataset = PhysicsDataset(self._setup.dataset, self._setup.scene_file(scene_id), *self._configs(scene_id))
        return replace(self._setup, dataset=dataset.cached())

    def _configs(self, scene_id: str) -> tuple[Path, dict[str, Path]]:
        """The stage's config file, and the objects' by template name."""
        path = self._setup.scene_file(scene_id)
        scene = json.loads(path.read_bytes())
        stage = scene["stage_instance"]["template_name"]
        objects = [instance["template_name"] for instance in scene.get("object_instances", [])]
        return _find([stage], self._stages, path)[stage], _find(objects, self._objects, path)


def _find(names: list[str], paths: list[str], scene: Path) -> dict[str, Path]:
    """As Habitat does, takes for each name the first path that contains it, in upper or lower case."""
    lines = [f"{path.lower()}\n" for path in paths]
    listing, ends, found = "".join(lines), list(accumulate(map(len, lines))), {}
    for name in dict.fromkeys(names):
        if (at := listing.find(name.lower())) < 0:
            raise EpisodeError(f"scene {scene}: the dataset has no template {name}")
        found[name] = Path(paths[bisect_right(ends, at)])
    return found
