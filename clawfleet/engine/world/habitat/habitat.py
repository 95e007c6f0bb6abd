"""Habitat in one process: its GL context, a studio for each live scene, and physics for each episode.

Use it from one thread, which the GL context is bound to.
"""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from clawfleet.engine.ports import EpisodeError, FleetError
from clawfleet.engine.world.habitat.catalogue import Catalogue, read_dataset
from clawfleet.engine.world.habitat.library import habitat_sim, mn
from clawfleet.engine.world.habitat.setup import BUILD_ADVICE, HabitatSetup
from clawfleet.engine.world.habitat.stage import EMPTY, Stage, new_simulator
from clawfleet.engine.world.habitat.studio import Studio, camera_spec
from clawfleet.engine.world.habitat.world import HabitatWorld

_GL_RENDERER = 0x1F01


class Habitat:
    def __init__(self, setup: HabitatSetup) -> None:
        if not habitat_sim.built_with_bullet:
            raise FleetError(f"habitat-sim was built without Bullet; {BUILD_ADVICE}")
        self._setup = setup
        self._studios: dict[str, Studio] = {}
        self._physics: dict[str, tuple[HabitatSetup, Any]] = {}  # for a studio's scene, the reduced dataset
        self._users: Counter[str] = Counter()
        # The first simulator owns the GL context and must outlive the others, so it holds no scene.
        # A colour camera would make it prepare light maps, which takes many seconds in software.
        self._owner = new_simulator(setup, EMPTY, [camera_spec("unused", (1, 1), "DEPTH")])
        self.renderer = f"{_gl_renderer()}, habitat-sim {habitat_sim.__version__}"
        with ExitStack() as stack:
            stack.callback(self._owner.close)
            if not _is_patched(self._owner, setup):
                raise FleetError(f"habitat-sim lacks the half-physics patch; {BUILD_ADVICE}")
            if setup.sharing:
                self._catalogue = Catalogue(setup)
                stack.pop_all()

    def open(self, scene_id: str, category: str | None, *, contacts: bool) -> HabitatWorld:
        """With no category the world has no targets, which changes nothing in its physics."""
        setup = self._setup
        with ExitStack() as stack:
            studio = self._borrow(scene_id)
            stack.callback(self._give_back, scene_id)
            stage: Stage = studio
            if setup.sharing:
                stage = self._new_physics(scene_id)
                stack.callback(stage.close)
            targets = stage.find(setup.goals[scene_id, category]) if category else ()
            if category and not targets:
                raise EpisodeError(f"scene {setup.scene_file(scene_id)} holds none of the split's {category} goals")
            world = HabitatWorld(setup, stage, studio, targets, contacts=contacts, close=lambda: owned.close())
            owned = stack.pop_all()
        return world

    @contextmanager
    def studio(self, scene_id: str) -> Iterator[Studio]:
        """For drawing stored poses."""
        studio = self._borrow(scene_id)
        try:
            yield studio
        finally:
            self._give_back(scene_id)

    def close(self) -> None:
        """Close the worlds first."""
        self._drop_idle_studios()
        self._owner.close()

    def _new_physics(self, scene_id: str) -> Stage:
        if scene_id not in self._physics:
            reduced = self._catalogue.for_physics(scene_id)
            self._physics[scene_id] = reduced, read_dataset(reduced)
        reduced, mediator = self._physics[scene_id]
        return Stage(reduced, scene_id, mediator)

    def _borrow(self, scene_id: str) -> Studio:
        if self._studios and not self._setup.sharing:
            raise RuntimeError("without sharing, a process holds one world at a time")
        if scene_id not in self._studios:
            self._drop_idle_studios()  # kept until now, since the next episode is often in the same scene
            with self._catalogue.for_studio(scene_id) if self._setup.sharing else nullcontext() as mediator:
                self._studios[scene_id] = Studio(self._setup, scene_id, mediator)
        self._users[scene_id] += 1
        return self._studios[scene_id]

    def _give_back(self, scene_id: str) -> None:
        self._users[scene_id] -= 1
        if not self._setup.sharing:
            self._drop_idle_studios()

    def _drop_idle_studios(self) -> None:
        for scene_id in [scene_id for scene_id in self._studios if not self._users[scene_id]]:
            self._studios.pop(scene_id).close()
            self._physics.pop(scene_id, None)
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the process would stay as large as its largest scene made it


def _gl_renderer() -> str:
    """Of the current context, which neither Habitat's bindings nor Magnum's can name."""
    find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    find.restype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint)
    return (find(b"glGetString")(_GL_RENDERER) or b"an unknown renderer").decode()


def _is_patched(sim: Any, setup: HabitatSetup) -> bool:
    """The patch leaves no mark, but with it a free body ignores gravity."""
    body = sim.get_articulated_object_manager().add_articulated_object_from_urdf(str(setup.urdf))
    sim.set_gravity(mn.Vector3(0, -9.8, 0))
    sim.step_physics(0.1)
    return abs(body.root_linear_velocity.y) < 0.01
