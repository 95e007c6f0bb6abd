"""Writes a Habitat dataset that costs about what HSSD costs, for the release's real episodes.

apt install sweethome3d-furniture && pip install trimesh
python tools/hssd_stand_in.py RELEASE OUTPUT [SCENE_ID ...]

Each object keeps its config, position, rotation, mass and motion type, and its meshes are chosen by the size of the
files that they replace. The shapes, their dimensions and the stages are made up, so scores in these scenes mean
nothing. docs/performance.md lists the assumptions.
"""

import argparse
import gzip
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.transform import Rotation

GEOMETRY_SHARE = 0.6  # of a render file; the rest is textures, which the stand-in lacks
BYTES_PER_HULL, POINTS_PER_HULL, MOST_HULLS = 3500, 64, 64
LARGEST_FIXED_M, LARGEST_ON_FLOOR_M, LARGEST_RAISED_M, SMALLEST_M = 2.0, 0.6, 0.25, 0.03
STAGE_MARGIN_M = 0.01
SHELF_M = 0.01  # the thickness of the fixed object under each raised loose one
ROOM_M = 4.0
SOURCE = "resources/hssd/humanclaw-hssd-val41"
DATASET = "hssd-hab.scene_dataset_config.json"


@dataclass(eq=False)
class Model:
    """A piece of furniture, standing on the origin, with a longest side of 1."""

    meshes: list[trimesh.Trimesh]  # one for each material

    @cached_property
    def size(self) -> int:
        return sum(24 * len(mesh.vertices) + 12 * len(mesh.faces) for mesh in self.meshes)

    @cached_property
    def points(self) -> np.ndarray:
        return np.unique(np.concatenate([mesh.vertices for mesh in self.meshes]), axis=0)

    @cached_property
    def corners(self) -> np.ndarray:
        return trimesh.bounds.corners([self.points.min(0), self.points.max(0)])

    @cached_property
    def stands_firmly(self) -> bool:
        """Whether the outline of its lowest points surrounds its centre by at least a sixth of its height."""
        base = self.points[self.points[:, 1] < 0.002][:, ::2]
        if len(base) < 4:
            return False
        return -ConvexHull(base, qhull_options="QJ").equations[:, 2].max() > max(0.1, self.points[:, 1].max() / 6)

    @cached_property
    def surface(self) -> np.ndarray:
        samples, _ = trimesh.sample.sample_surface(trimesh.util.concatenate(self.meshes), 4000, seed=0)
        return np.concatenate([self.points[:: 1 + len(self.points) // 4000], samples])


def read_furniture(folder: Path) -> list[Model]:
    models = []
    for library in sorted(folder.glob("*.sh3f")):
        with zipfile.ZipFile(library) as archive:
            for name in sorted(name for name in archive.namelist() if name.endswith(".obj")):
                source = io.StringIO(archive.read(name).decode("latin-1"))
                scene = trimesh.load_scene(source, "obj", skip_materials=True, process=False)
                meshes = [mesh for mesh in scene.geometry.values() if isinstance(mesh, trimesh.Trimesh)]
                low, high = scene.bounds
                origin = np.array([(low[0] + high[0]) / 2, low[1], (low[2] + high[2]) / 2])
                scaled = [((mesh.vertices - origin) / (high - low).max(), mesh.faces) for mesh in meshes]
                models.append(Model([trimesh.Trimesh(*each, process=False) for each in scaled]))
    if not models:
        raise SystemExit(f"{folder} holds no .sh3f library; install sweethome3d-furniture, or give --furniture")
    return models


def choose(models: list[Model], name: str, size: float) -> Model:
    """One of the three models that are nearest to that many bytes, and always the same one for a name."""
    nearest = sorted(models, key=lambda model: abs(model.size - size))[:3]
    return nearest[zlib.crc32(name.encode()) % len(nearest)]


def glb(meshes: list[trimesh.Trimesh]) -> bytes:
    scene = trimesh.Scene()
    for mesh in meshes:
        colour = np.random.default_rng(len(mesh.vertices)).uniform(0.2, 0.9, 3)
        material = trimesh.visual.material.PBRMaterial(baseColorFactor=[*colour, 1], metallicFactor=0)
        mesh.visual = trimesh.visual.TextureVisuals(material=material)
        scene.add_geometry(mesh)
    return scene.export(file_type="glb", include_normals=True)


@cache
def render_file(model: Model) -> bytes:
    return glb(model.meshes)


@cache
def collider_file(model: Model, hulls: int) -> bytes:
    """A convex decomposition. Every vertex lies on its part's hull, so cutting these to their hulls gains nothing."""
    parts = [model.surface]
    while len(parts) < min(hulls, MOST_HULLS):
        points = parts.pop(0)
        parts += np.array_split(points[points[:, np.ptp(points, axis=0).argmax()].argsort(kind="stable")], 2)
    meshes, random = [], np.random.default_rng(0)
    for points in parts:
        hull = ConvexHull(points, qhull_options="QJ").vertices
        most = POINTS_PER_HULL * hulls // len(parts)
        if len(hull) > most:  # keep the points that are outermost in the most directions
            directions = random.normal(size=(3, 16 * most))
            wins = np.bincount((points[hull] @ directions).argmax(0), minlength=len(hull))
            hull = hull[np.argsort(-wins, kind="stable")[:most]]
        meshes.append(
            trimesh.Trimesh(points[hull], ConvexHull(points[hull], qhull_options="QJ").simplices, process=False)
        )
    return glb(meshes)


def box(low: list[float], high: list[float]) -> trimesh.Trimesh:
    mesh = trimesh.creation.box(bounds=np.array([low, high], float))
    mesh.unmerge_vertices()  # so that its faces are shaded flat
    return mesh


class StandIn:
    def __init__(self, release: Path, output: Path, furniture: list[Model]) -> None:
        self._release, self._output, self._furniture = release, output, furniture
        self._objects = output / "objects/humanclaw"
        self._assets = read_json(release / SOURCE / "asset_requirements.json")["assets"]
        self._firm = [model for model in furniture if model.stands_firmly]
        self._models: dict[str, Model] = {}  # by the name of a render file
        # A mesh is shared between scenes, so it must stand firmly if it is loose in any of them.
        self._loose_meshes = {
            self._config(instance)["render_asset"]
            for scene in (release / SOURCE / "scenes").iterdir()
            for instance in read_json(scene)["object_instances"]
            if instance["motion_type"] == "DYNAMIC"
        }
        for folder in self._objects, output / "stages", output / "scenes":
            folder.mkdir(parents=True, exist_ok=True)
        (self._objects / "shelf.glb").write_bytes(glb([box([-0.5, -SHELF_M, -0.5], [0.5, 0, 0.5])]))
        dataset = read_json(release / SOURCE / DATASET)
        del dataset["semantic_scene_descriptor_instances"]
        del dataset["scene_instances"]["default_attributes"]["semantic_scene_instance"]
        dataset["objects"]["paths"][".json"] = ["objects/*"]
        write_json(output / DATASET, dataset)

    def write_scene(self, scene_id: str) -> str:
        scene = read_json(self._release / SOURCE / f"scenes/{scene_id}.scene_instance.json")
        instances = scene["object_instances"]
        configs = [self._config(instance) for instance in instances]
        models = [self._write_meshes(config) for config in configs]
        for instance, config in zip(instances, configs, strict=True):
            write_json(self._objects / f"{instance['template_name']}.object_config.json", config)
        shard = self._release / f"resources/benchmark/episodes/val/content/{scene_id}.json.gz"
        starts = np.array(
            [row["start_position"] for row in json.loads(gzip.decompress(shard.read_bytes()))["episodes"]]
        )
        self._write_stage(scene_id, starts, np.array([instance["translation"] for instance in instances]))
        shelves = arrange(instances, models, starts)
        for index, shelf in enumerate(shelves):
            shelf["template_name"] = f"shelf_{scene_id}_{index:04d}"
            config = {"render_asset": "shelf.glb", "friction_coefficient": 1.0, "restitution_coefficient": 0.0}
            write_json(self._objects / f"{shelf['template_name']}.object_config.json", config)
        path = self._output / f"scenes/{scene_id}.scene_instance.json"
        write_json(path, scene | {"object_instances": instances + shelves})
        files = {config[key] for config in configs for key in ("render_asset", "collision_asset") if key in config}
        made = sum((self._objects / name).stat().st_size for name in files)
        real = sum(self._assets["objects"][name]["size_bytes"] for name in files)
        loose = sum(instance["motion_type"] == "DYNAMIC" for instance in instances)
        counts = f"{len(instances)} objects, of which {loose} are loose, and {len(shelves)} shelves"
        return f"{scene_id}: {counts}; {made / 1e6:.0f} MB of meshes for HSSD's {real / 1e6:.0f} MB"

    def _config(self, instance: dict[str, Any]) -> dict[str, Any]:
        return read_json(self._release / SOURCE / f"objects/humanclaw/{instance['template_name']}.object_config.json")

    def _write_meshes(self, config: dict[str, Any]) -> Model:
        render, sizes = config["render_asset"], self._assets["objects"]
        if render not in self._models:
            models = self._firm if render in self._loose_meshes else self._furniture
            self._models[render] = choose(models, render, GEOMETRY_SHARE * sizes[render]["size_bytes"])
            (self._objects / render).write_bytes(render_file(self._models[render]))
        model, collider = self._models[render], config.get("collision_asset", render)
        if ".collider" in collider:
            hulls = max(1, sizes[collider]["size_bytes"] // BYTES_PER_HULL)
            (self._objects / collider).write_bytes(collider_file(model, hulls))
        elif collider != render:  # the supplement's mirrored copy of a render mesh
            (self._objects / collider).write_bytes(render_file(model))
        return model

    def _write_stage(self, scene_id: str, starts: np.ndarray, places: np.ndarray) -> None:
        """Floors of a room's size, four walls, and furniture along one wall for the weight of windows and doors."""
        everything = np.concatenate([starts, places])
        (x0, _, z0), (x1, _, z1) = everything.min(0) - 2, everything.max(0) + 2
        rooms = [(x, z) for x in np.arange(x0, x1, ROOM_M) for z in np.arange(z0, z1, ROOM_M)]
        meshes = [box([x, -0.1, z], [x + ROOM_M, 0, z + ROOM_M]) for x, z in rooms]
        meshes += [box([x0, 0, z], [x1, 3, z + 0.1]) for z in (z0, z1)]
        meshes += [box([x, 0, z0], [x + 0.1, 3, z1]) for x in (x0, x1)]
        upstairs = starts[starts[:, 1] > 2]
        meshes += [box([x - 2, y - 0.4, z - 2], [x + 2, y - 0.3, z + 2]) for x, y, z in upstairs]
        size = GEOMETRY_SHARE * self._assets["stages"][f"{scene_id}.glb"]["size_bytes"]
        for index, x in enumerate(places_along := np.linspace(x0 + 1, x1 - 1, 12)):
            fitting = choose(self._furniture, f"{scene_id} {index}", size / len(places_along))
            meshes += [mesh.copy().apply_translation([x, 1, z0 + 0.6]) for mesh in fitting.meshes]
        (self._output / f"stages/{scene_id}.glb").write_bytes(glb(meshes))
        config = {"render_asset": f"{scene_id}.glb", "up": [0, 1, 0], "front": [0, 0, -1], "margin": STAGE_MARGIN_M}
        config |= {"friction_coefficient": 0.8, "restitution_coefficient": 0.0}
        write_json(self._output / f"stages/{scene_id}.stage_config.json", config)


def arrange(instances: list[dict[str, Any]], models: list[Model], starts: np.ndarray) -> list[dict[str, Any]]:
    """Scales each instance to the room that it has, and returns a shelf for each loose one that is off the floor."""
    places = np.array([instance["translation"] for instance in instances])
    loose = np.array([instance["motion_type"] == "DYNAMIC" for instance in instances])
    turned = [
        Rotation.from_quat(instance["rotation"], scalar_first=True).apply(model.corners)
        for instance, model in zip(instances, models, strict=True)
    ]
    bounds = np.array([[corners.min(0), corners.max(0)] for corners in turned])  # of each at a scale of 1
    # Fixed objects keep out of these boxes: first a standing body at each start, then the loose objects.
    taken = list(np.stack([starts - [0.6, 0.3, 0.6], starts + np.array([0.6, 1.8, 0.6])], axis=1))
    shelves = []
    gaps = KDTree(places[loose]).query(places[loose], k=2)[0][:, 1]
    for index, gap in zip(np.flatnonzero(loose), gaps, strict=True):
        x, y, z = places[index]
        raised = y > 3 * STAGE_MARGIN_M
        scale = float(np.clip(0.6 * gap, SMALLEST_M, LARGEST_RAISED_M if raised else LARGEST_ON_FLOOR_M))
        low, high = places[index] + scale * bounds[index]
        lift = 0.0 if raised and low[1] > 2 * SHELF_M else STAGE_MARGIN_M - low[1]
        instances[index] |= {"non_uniform_scale": [scale] * 3, "translation": [x, y + lift, z]}
        taken.append(np.array([low - 0.02, high + 0.02 + max(lift, 0)]))
        if not lift:
            centre, (width, _, depth) = (low + high) / 2, high - low
            place = {"translation": [centre[0], low[1], centre[2]], "non_uniform_scale": [width, 1.0, depth]}
            shelves.append(place | {"motion_type": "STATIC"})
    lows, highs = np.array(taken).transpose(1, 0, 2)
    gaps = KDTree(places).query(places[~loose], k=2)[0][:, 1]
    for index, gap in zip(np.flatnonzero(~loose), gaps, strict=True):
        for scale in np.geomspace(np.clip(2 * gap, 0.5, LARGEST_FIXED_M), SMALLEST_M, 24).tolist():
            low, high = places[index] + scale * bounds[index]
            if not ((low < highs) & (high > lows)).all(axis=1).any():
                break
        instances[index]["non_uniform_scale"] = [scale] * 3
    return shelves


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a full copy of the HumanCLAW release")
    parser.add_argument("output", type=Path, help="a new folder; all 41 scenes take about 2 GB")
    parser.add_argument("scenes", nargs="*", help="the default is every scene")
    parser.add_argument("--furniture", type=Path, default=Path("/usr/share/sweethome3d/furniture"))
    args = parser.parse_args()
    known = sorted(path.name.partition(".")[0] for path in (args.release / SOURCE / "scenes").glob("*.json"))
    if not known:
        parser.error(f"{args.release} has no scenes in {SOURCE}")
    if unknown := set(args.scenes) - set(known):
        parser.error(f"the release has no scene {', '.join(sorted(unknown))}")
    if any(args.output.glob("*")):
        parser.error(f"{args.output} is not empty")
    stand_in = StandIn(args.release, args.output, read_furniture(args.furniture))
    for scene_id in args.scenes or known:
        print(stand_in.write_scene(scene_id), flush=True)
    print(f"Give clawfleet --scene-dataset-config {args.output / DATASET}")


if __name__ == "__main__":
    main()
