"""Reduced meshes: a copy of one scene's dataset, with only the vertices that Habitat's physics can use.

Each episode's physics loads this copy in place of the original, and no bit of any result changes. Bullet finds a convex
shape's support point by scanning all its vertices, and takes the first whose float32 dot product with a direction is
the largest. A vertex that the scan can never choose can be left out.

This module does not import Habitat.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from scipy.spatial import ConvexHull, QhullError
from scipy.spatial.transform import Rotation

from clawfleet.engine.ports import FleetError
from clawfleet.utils.files import replace_unsynced

# Transforming a vertex and taking its dot product err by under 1e-6 of its distance from the origin, in float32.
_ROUNDING = 1e-5
_COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_POINTS, _TRIANGLES = 0, 4
_QUANTIZATION = "KHR_mesh_quantization"
_HEADER = struct.Struct("<4sIII4s")  # of the file, and of its JSON chunk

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


class MeshUse(IntEnum):
    """What physics takes from a mesh. Each use includes those before it."""

    BOUNDS = 0  # an object's render mesh, whose bounding box gives its centre of mass
    HULLS = 1  # an object's collision mesh
    TRIANGLES = 2  # a stage


class UnsupportedMesh(Exception):
    """The file uses a feature that is not handled here, so Habitat must load the original."""


def _read_exact_json(data: bytes) -> Any:
    """Parses JSON but keeps each real number's text, since Habitat might round another spelling of it differently."""
    return json.loads(data, parse_float=orjson.Fragment)


def support_vertices(points: np.ndarray, tolerance: float) -> np.ndarray:
    """The indices, in order, of the vertices that a scan for the support point could choose.

    These are the first vertex, which wins for a direction of zero, and all within `tolerance` of the convex hull's
    surface, which can win by rounding. Of equal vertices only the first can win.
    """
    distinct = np.sort(np.unique(points, axis=0, return_index=True)[1])
    points = points[distinct].astype(float)
    try:
        hull = ConvexHull(points)
    except QhullError:  # the mesh is flat, so every vertex lies on the surface
        return distinct
    kept = np.zeros(len(points), bool)
    kept[0] = kept[hull.vertices] = True
    others, planes = np.flatnonzero(~kept), hull.equations
    for block in np.array_split(others, 1 + len(others) * len(planes) // 200_000):
        kept[block] = (points[block] @ planes[:, :3].T + planes[:, 3]).max(axis=1) >= -tolerance
    return distinct[kept]


def reduce_glb(data: bytes, use: MeshUse) -> bytes:
    """A GLB file with the same nodes and meshes, no material or texture, and only the vertices that `use` needs."""
    try:
        return _reduce(data, use)
    except (LookupError, ValueError, TypeError, struct.error, RecursionError) as error:
        raise UnsupportedMesh(f"{type(error).__name__}: {error}") from None


def _reduce(data: bytes, use: MeshUse) -> bytes:
    magic, version, _, length, _ = _HEADER.unpack_from(data)
    if (magic, version) != (b"glTF", 2):
        raise UnsupportedMesh("it is not a GLB file")
    text, binary = data[_HEADER.size :][:length], memoryview(data)[_HEADER.size + length + 8 :]
    source, exact = json.loads(text), _read_exact_json(text)
    if "skins" in source or len(source["buffers"]) != 1 or "uri" in source["buffers"][0]:
        raise UnsupportedMesh("it has skins, or buffers in other files")
    placements: dict[int, list[np.ndarray]] = {}
    for index, transform in _mesh_transforms(source):
        placements.setdefault(index, []).append(transform)

    writer, meshes = _GlbWriter(), []
    for index, mesh in enumerate(source["meshes"]):
        primitives = []
        for primitive in mesh["primitives"]:
            accessor = source["accessors"][primitive["attributes"]["POSITION"]]
            points = _read_accessor(source, binary, accessor, 3)
            if "targets" in primitive or not np.isfinite(points).all():
                raise UnsupportedMesh("it has morph targets, or a vertex that is not finite")
            reduced: dict[str, Any] = {"mode": _POINTS}
            if use is MeshUse.BOUNDS:
                points = points[np.unique([points.argmin(axis=0), points.argmax(axis=0)])]
            elif use is MeshUse.HULLS:
                points = points[_hull_indices(points, accessor.get("normalized", False), placements.get(index, []))]
            else:
                reduced["mode"] = primitive.get("mode", _TRIANGLES)
                if "indices" in primitive:
                    faces = source["accessors"][primitive["indices"]]
                    reduced["indices"] = writer.add(_read_accessor(source, binary, faces, 1), faces)
            primitives.append(reduced | {"attributes": {"POSITION": writer.add(points, accessor)}})
        meshes.append({"primitives": primitives})

    fields = ("children", "mesh", "matrix", "translation", "rotation", "scale")
    head = {key: exact[key] for key in ("scene", "scenes") if key in exact}
    head["nodes"] = [{key: node[key] for key in fields if key in node} for node in exact["nodes"]]
    if _QUANTIZATION in source.get("extensionsUsed", ()):
        head |= {"extensionsUsed": [_QUANTIZATION], "extensionsRequired": [_QUANTIZATION]}
    return writer.finish(head | {"meshes": meshes})


def _hull_indices(points: np.ndarray, normalized: bool, transforms: list[np.ndarray]) -> np.ndarray:
    if normalized:
        points = np.maximum(points / np.iinfo(points.dtype).max, -1.0)
    radius, tolerance = np.linalg.norm(points.astype(float), axis=1).max(), 0.0
    for transform in [np.eye(4), *transforms]:  # Bullet gets the vertices after their node's transform
        most, _, least = np.linalg.svd(transform[:3, :3], compute_uv=False)
        reach = most * radius + np.linalg.norm(transform[:3, 3])
        tolerance = max(tolerance, _ROUNDING * reach / least if least else np.inf)
    return support_vertices(points, tolerance)


def _mesh_transforms(source: dict[str, Any]) -> Iterator[tuple[int, np.ndarray]]:
    """Each use of a mesh by a node, with the transform from the mesh to the file's frame."""

    def walk(node: dict[str, Any], parent: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        local = np.eye(4)
        if "matrix" in node:
            local = np.reshape(node["matrix"], (4, 4)).T
        else:
            local[:3, :3] = Rotation.from_quat(node["rotation"]).as_matrix() if "rotation" in node else np.eye(3)
            local[:3, :3] *= node.get("scale", 1)
            local[:3, 3] = node.get("translation", 0)
        if "mesh" in node:
            yield node["mesh"], parent @ local
        for child in node.get("children", ()):
            yield from walk(source["nodes"][child], parent @ local)

    for root in source["scenes"][source.get("scene", 0)]["nodes"]:
        yield from walk(source["nodes"][root], np.eye(4))


def _read_accessor(source: dict[str, Any], binary: memoryview, accessor: dict[str, Any], width: int) -> np.ndarray:
    view, kind = source["bufferViews"][accessor["bufferView"]], np.dtype(_COMPONENTS[accessor["componentType"]])
    if "sparse" in accessor or "extensions" in view:
        raise UnsupportedMesh("it has sparse or compressed vertices")
    offset = view.get("byteOffset", 0) + accessor.get("byteOffset", 0)
    strides = view.get("byteStride", width * kind.itemsize), kind.itemsize
    return np.ndarray((accessor["count"], width), kind, binary, offset, strides)


class _GlbWriter:
    """Collects arrays as the accessors of a new GLB file."""

    def __init__(self) -> None:
        self._binary = bytearray()
        self._views: list[dict[str, Any]] = []
        self._accessors: list[dict[str, Any]] = []

    def add(self, rows: np.ndarray, like: dict[str, Any]) -> int:
        self._views.append({"buffer": 0, "byteOffset": len(self._binary), "byteLength": rows.nbytes})
        layout = {key: like[key] for key in ("componentType", "type", "normalized") if key in like}
        self._accessors.append(layout | {"bufferView": len(self._views) - 1, "count": len(rows)})
        self._binary += rows.tobytes() + bytes(-rows.nbytes % 4)
        return len(self._accessors) - 1

    def finish(self, head: dict[str, Any]) -> bytes:
        head |= {"asset": {"version": "2.0"}, "accessors": self._accessors, "bufferViews": self._views}
        text = orjson.dumps(head | {"buffers": [{"byteLength": len(self._binary)}]})
        text += b" " * (-len(text) % 4)
        tail = struct.pack("<I4s", len(self._binary), b"BIN\0") + self._binary
        return _HEADER.pack(b"glTF", 2, _HEADER.size + len(text) + len(tail), len(text), b"JSON") + text + tail


class PhysicsDataset:
    """The reduced dataset of one scene, written once and cached.

    Its folder is named by a hash of all its sources, and each file is replaced atomically with the same bytes, so
    processes need no lock to share it.
    """

    def __init__(self, dataset: Path, scene: Path, stage: Path, objects: Mapping[str, Path]) -> None:
        """`stage` and `objects` are the config files that Habitat takes for the scene's template names."""
        self._dataset, self._scene, self._stage, self._objects = dataset, scene, stage, objects
        self._texts = {path: path.read_bytes() for path in (dataset, scene, stage, *objects.values())}
        self._configs = {
            path: _without_unused(_read_exact_json(self._texts[path])) for path in (stage, *objects.values())
        }
        self._uses: dict[Path, MeshUse] = {}
        for path, config in self._configs.items():
            meshes = [path.parent / config[key] for key in _ASSETS if (path.parent / config.get(key, "")).is_file()]
            for mesh in meshes:  # without a collision mesh, Habitat collides with the render mesh
                use = MeshUse.HULLS if mesh == meshes[-1] else MeshUse.BOUNDS
                self._uses[mesh] = max(self._uses.get(mesh, use), MeshUse.TRIANGLES if path == stage else use)

    def cached(self) -> Path:
        """Returns the dataset's config file, after writing the dataset if it is absent or damaged."""
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folders = [self._folder_in(root.absolute()) for root in (self._dataset.parent / FOLDER, user_cache / FOLDER)]
        if intact := next(filter(_is_intact, folders), None):
            return intact / _DATASET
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
        scene = _without_unused(_read_exact_json(self._texts[self._scene]))
        scene["stage_instance"]["template_name"] = str(copies[self._stage])
        for instance in scene.get("object_instances", ()):
            instance["template_name"] = str(copies[self._objects[instance["template_name"]]])
        yield folder / "scenes" / self._scene.name, orjson.dumps(scene)

        source, dataset = _read_exact_json(self._texts[self._dataset]), {}
        for section, name in ("stages", "stages"), ("objects", "objects"), ("scene_instances", "scenes"):
            dataset[section] = {"paths": {".json": [name]}}
            if defaults := _without_unused(source.get(section, {}).get("default_attributes", {})):
                dataset[section]["default_attributes"] = defaults
        yield folder / _DATASET, orjson.dumps(dataset)


def _without_unused(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _UNUSED}


def _is_intact(folder: Path) -> bool:
    """Whether each file has its checksum. Habitat would silently use the render mesh for a missing collision mesh."""
    try:
        digests = orjson.loads((folder / _CHECKSUM).read_bytes())
        return all(hashlib.sha256((folder / name).read_bytes()).hexdigest() == each for name, each in digests.items())
    except (OSError, ValueError):
        return False
