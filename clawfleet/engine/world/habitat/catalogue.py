"""The dataset's templates, read once for many simulators."""

import json
from pathlib import Path

from clawfleet.engine.world.habitat.library import habitat_sim
from clawfleet.engine.world.habitat.setup import HabitatSetup


class Catalogue:
    """Its simulators must all render, or all not."""

    def __init__(self, setup: HabitatSetup) -> None:
        self._setup = setup
        self._mediator = habitat_sim.metadata.MetadataMediator()
        self._mediator.active_dataset = str(setup.dataset)
        self._paths = sorted(self._mediator.object_template_manager.get_template_handles())
        self._indexed: set[str] = set()

    def for_scene(self, scene_id: str) -> habitat_sim.metadata.MetadataMediator:
        if scene_id not in self._indexed:
            instances = json.loads(self._setup.scene_file(scene_id).read_bytes()).get("object_instances", [])
            self._index({instance["template_name"] for instance in instances})
            self._indexed.add(scene_id)
        return self._mediator

    def _index(self, names: set[str]) -> None:
        """Registers templates again, under the names that a scene calls them by.

        Habitat finds such a name at once. For any other it takes the first path that holds it, in any case, and among
        HSSD's 14,537 those searches cost each simulator seconds.
        """
        templates, listing = self._mediator.object_template_manager, "\n".join(self._paths).lower()
        for name in sorted(names):
            if "." in name or (at := listing.find(name.lower())) < 0:
                continue
            path = self._paths[listing.count("\n", 0, at)]
            if Path(path).name == f"{name}.object_config.json":  # so its objects keep their handles
                templates.register_template(templates.get_template_by_handle(path), name)
