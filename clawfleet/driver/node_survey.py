"""Finds a cluster node's hardware and software, and whether it has the run's scenes. It runs on that node.

It is separate from `nodes.py` so that a node need not import the driver.
"""

from collections.abc import Collection
from importlib.util import find_spec

from clawfleet.engine.motion.manifest import size_and_sha256
from clawfleet.engine.release.dataset import read_scenes
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.errors import InputError
from clawfleet.schedulers.sizing import NodeInfo
from clawfleet.utils.machine import environment, free_gpu_memory, free_memory, gpu_name, pick_gpus, usable_cpus


def survey_node(
    declared_cpus: int, gpus: str, habitat: HabitatSetup | None, files: dict[str, str], scenes: list[str]
) -> NodeInfo:
    """`files` is the result of `world_files` on the driver, for the same scenes."""
    picked = pick_gpus(gpus)
    return NodeInfo(
        cores=min(usable_cpus(), declared_cpus),
        environment=environment(),
        gpus={index: gpu_name(index) for index in picked},
        scene_problem=_scene_problem(habitat, files, scenes) if habitat else None,
        free_bytes=free_memory(),
        gpu_free_bytes=dict(zip(picked, free_gpu_memory(picked), strict=True)) if habitat else {},
    )


def world_files(habitat: HabitatSetup, scenes: Collection[str]) -> dict[str, str]:
    """The digest of each file that a simulator opens."""
    found = {f"scene {name}": files.digest for name, files in read_scenes(habitat, scenes, scenes).items()}
    return found | {str(path): size_and_sha256(path)[1] for path in (habitat.physics_config, habitat.urdf)}


def _scene_problem(habitat: HabitatSetup, files: dict[str, str], scenes: list[str]) -> str | None:
    try:
        own = world_files(habitat, scenes)
    except InputError as error:
        return str(error)
    if unlike := [name for name in files if own[name] != files[name]]:
        return f"its {unlike[0]} differs from the driver's"
    return None if find_spec("habitat_sim") else "its Python lacks habitat_sim"
