"""A Habitat dataset of one scene with reduced meshes, which each episode's physics loads in place of the original.

It is written once and cached. Its folder is named after all that it is made from, and each file is replaced atomically
with the same bytes, so processes need no lock to share it. Imports no Habitat.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from clawfleet.engine.ports import FleetError
from clawfleet.engine.store.files import replace_unsynced
from clawfleet.engine.world.habitat.meshes import UnsupportedMesh, Use, read_json, reduce_glb

FOLDER = "clawfleet-physics"
_VERSION = 1  # raise it with any change to what is written
_DATASET = "physics.scene_dataset_config.json"
_CHECKSUM = "checksum"
_ASSETS = ("render_asset", "collision_asset")
# Physics reads none of these, and some name files that would not be found from the cache.
_UNUSED = {
    *("user_defined", "marker_sets", "semantic_asset", "semantic_descriptor_filename", "nav_asset"),
    *("semantic_scene_instance", "navmesh_instance", "default_lighting"),
    *("default_pbr_shader_config", "pbr_shader_region_configs"),
}


class PhysicsDataset:
    def __init__(self, dataset: Path, scene: Path, stage: Path, objects: Mapping[str, Path]) -> None:
        """`stage` and `objects` are the config files that Habitat takes for the scene's template names."""
        self._dataset, self._scene, self._stage, self._objects = dataset, scene, stage, objects
        self._texts = {path: path.read_bytes() for path in (dataset, scene, stage, *objects.values())}
        self._configs = {path: _used(read_json(self._texts[path])) for path in (stage, *objects.values())}
        self._uses: dict[Path, Use] = {}
        for path, config in self._configs.items():
            meshes = [path.parent / config[key] for key in _ASSETS if (path.parent / config.get(key, "")).is_file()]
            for mesh in meshes:  # without a collision mesh, Habitat collides with the render mesh
                use = Use.HULLS if mesh == meshes[-1] else Use.BOUNDS
                self._uses[mesh] = max(self._uses.get(mesh, use), Use.TRIANGLES if path == stage else use)

    def cached(self) -> Path:
        """Returns the dataset's config file, after writing the dataset if it is absent or damaged."""
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folders = [self._folder_in(root.absolute()) for root in (self._dataset.parent / FOLDER, user_cache / FOLDER)]
        if whole := next(filter(_is_whole, folders), None):
            return whole / _DATASET
        causes = []
        for folder in folders:
            try:
                self._write(folder)
                return folder / _DATASET
            except OSError as error:
                causes.append(f"{folder.parent} ({error.strerror})")
        raise FleetError(
            f"the scenes' collision meshes cannot be cached in {' or '.join(causes)}; "
            "set XDG_CACHE_HOME to a folder that can be written"
        )

    def _folder_in(self, root: Path) -> Path:
        meshes = [(mesh, (status := mesh.stat()).st_size, status.st_mtime_ns) for mesh in self._uses]
        sources = _VERSION, root, self._texts, self._objects, meshes  # the files hold absolute paths
        return root / f"{self._scene.name.partition('.')[0]}-{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}"

    def _write(self, folder: Path) -> None:
        for name in "meshes", "stages", "objects", "scenes":
            (folder / name).mkdir(parents=True, exist_ok=True)
        digests = {}
        for path, data in self._files(folder):
            replace_unsynced(path, data)
            digests[str(path.relative_to(folder))] = hashlib.sha256(data).hexdigest()
        replace_unsynced(folder / _CHECKSUM, orjson.dumps(digests))

    def _files(self, folder: Path) -> Iterator[tuple[Path, bytes]]:
        meshes = {}
        for index, (mesh, use) in enumerate(self._uses.items()):
            meshes[mesh] = mesh.absolute()
            with suppress(UnsupportedMesh):
                reduced = reduce_glb(mesh.read_bytes(), use)
                meshes[mesh] = folder / "meshes" / f"{index}.glb"
                yield meshes[mesh], reduced

        # A config keeps its file's name, which gives an object its handle.
        copies = {path: folder / ("stages" if path == self._stage else "objects") / path.name for path in self._configs}
        for path, config in self._configs.items():
            assets = {key: meshes.get(path.parent / config.get(key, "")) for key in _ASSETS}
            yield copies[path], orjson.dumps(config | {key: str(mesh) for key, mesh in assets.items() if mesh})

        # Habitat finds a template at once by its full path, and only by a search of them all by any other name.
        scene = _used(read_json(self._texts[self._scene]))
        scene["stage_instance"]["template_name"] = str(copies[self._stage])
        for instance in scene.get("object_instances", ()):
            instance["template_name"] = str(copies[self._objects[instance["template_name"]]])
        yield folder / "scenes" / self._scene.name, orjson.dumps(scene)

        source, dataset = read_json(self._texts[self._dataset]), {}
        for section, name in ("stages", "stages"), ("objects", "objects"), ("scene_instances", "scenes"):
            dataset[section] = {"paths": {".json": [name]}}
            if defaults := _used(source.get(section, {}).get("default_attributes", {})):
                dataset[section]["default_attributes"] = defaults
        yield folder / _DATASET, orjson.dumps(dataset)


def _used(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _UNUSED}


def _is_whole(folder: Path) -> bool:
    """Habitat would silently collide with the render mesh in place of a collision mesh that has been purged."""
    try:
        digests = orjson.loads((folder / _CHECKSUM).read_bytes())
        return all(hashlib.sha256((folder / name).read_bytes()).hexdigest() == each for name, each in digests.items())
    except (OSError, ValueError):
        return False
