"""Which nodes of a cluster make motion, and which simulate."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

HardwareKind = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class NodeInfo:
    """What was found on a node."""

    cores: int
    environment: dict[str, str]  # the processor and library versions
    gpus: dict[int, str]  # the name of each that may be used
    lacks: str | None = None  # why it cannot open the run's scenes
    free_bytes: float = math.inf
    gpu_free_bytes: dict[int, int] = field(default_factory=dict)  # of each that may render


@dataclass(frozen=True, kw_only=True)
class NodeRole:
    devices: list[str]  # one for each motion server
    simulates: bool
    gpus: list[int]  # to render on
    why_not: str | None  # it has no work at all


class RolePolicy:
    """Each job goes to nodes of one kind, the largest at the start: across kinds, a score would depend on placement."""

    def __init__(self, first: Sequence[NodeInfo], motion_on_gpu: bool, render_on_gpu: bool) -> None:
        self._motion_on_gpu, self._render_on_gpu = motion_on_gpu, render_on_gpu
        self._motion = _largest(first, motion_on_gpu)
        self._world = _largest([node for node in first if not node.lacks], render_on_gpu)
        cores = [node.cores for node in first if self._motion in _offers(node, motion_on_gpu).values()]
        self.motion_cores = min(cores, default=1)  # sets every server's threads, since bits can depend on those

    def of(self, node: NodeInfo) -> NodeRole:
        motion = [at for at, kind in _offers(node, self._motion_on_gpu).items() if kind == self._motion]
        world = [at for at, kind in _offers(node, self._render_on_gpu).items() if kind == self._world]
        simulates = bool(world) and not node.lacks
        return NodeRole(
            devices=["cpu" if at is None else f"cuda:{at}" for at in motion],
            simulates=simulates,
            gpus=[at for at in world if at is not None and simulates],
            why_not=None if motion or simulates else self._why_not(node),
        )

    def _why_not(self, node: NodeInfo) -> str:
        offers = _offers(node, self._render_on_gpu)
        if node.lacks or not offers:
            return node.lacks or ("it has no GPU" if node.cores else "it declares no CPU")
        wanted = dict(self._world or ())
        unlike = [
            f"{key} {value}, not {wanted.get(key)}" for key, value in min(offers.values()) if value != wanted.get(key)
        ]
        return f"a score would depend on its {'; '.join(unlike)}"


def _offers(node: NodeInfo, on_gpu: bool) -> dict[int | None, HardwareKind]:
    """The kind of each of its GPUs, or under None, that of its CPU."""
    kind = tuple(sorted(node.environment.items()))
    if not node.cores:
        return {}
    return {at: (*kind, ("GPU", name)) for at, name in node.gpus.items()} if on_gpu else {None: kind}


def _largest(nodes: Sequence[NodeInfo], on_gpu: bool) -> HardwareKind | None:
    sizes: Counter[HardwareKind] = Counter()
    for node in nodes:
        for kind in _offers(node, on_gpu).values():
            sizes[kind] += 1 if on_gpu else node.cores
    return max(sorted(sizes), key=sizes.__getitem__, default=None)
