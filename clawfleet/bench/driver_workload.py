"""Stand-ins for the model, the motion server and the world. They answer at once, with records of the real size."""

import json
import random
import time

import numpy as np

from clawfleet.actors.host import Host
from clawfleet.actors.messages import Play
from clawfleet.engine import workload
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.verifier import pick_route
from clawfleet.engine.job import Rules
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.player import Player
from clawfleet.engine.ports import Chunk, ChunkRequest, Motion, Worlds
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Service, served
from clawfleet.engine.vlm.gate import Ask, Gate
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.engine.vlm.wire import SIMULATED_FINGERPRINT
from clawfleet.engine.world.readings import Contact, Played, Poses, Spawn, View

LOOSE_OBJECTS = 65  # the median of the split's scenes
_FRAMES, _JOINTS = 15, 54
_CONTACTS_PER_FRAME = 8  # the recorded Habitat cases have 79 to 167 in a chunk
_PAIRS_PER_FRAME = 8  # of loose objects that rest on each other
_PNG_BYTES, _THUMBNAIL_BYTES = 200_000, 8_000
_JITTER = 2e-7  # Habitat lets no body sleep, so the last bits of a resting object's pose change in most frames
_PLAN_TEXTS = ("visible_state", "mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning")
_REVIEW_TEXTS = ("lane_observation", "reason")
_WORDS_PER_TEXT = 43  # a step's replies then have the published number of tokens, at four characters each
_PHRASES = "the floor ahead is clear up to a cabinet beside an open door and turning left should bring it into view"
_ACTIONS = {
    action.skill: action
    for action in (
        *(actions.walk("normal"), actions.turn(30), actions.side_step(0.25), actions.sit(0.45)),
        *(actions.step_back(0.3), actions.climb_up(), actions.climb_down(), actions.stop()),
    )
}
_UNVERIFIED = [skill for skill, action in _ACTIONS.items() if not pick_route(action, {})]
# The share of those steps in which the planner proposed a walk, and the verifier replaced it.
_REPLACED = workload.VERIFIED_SHARE * workload.OVERRIDE_SHARE / sum(map(workload.SKILL_SHARES.__getitem__, _UNVERIFIED))


class StandInHost(Host):
    """A real episode host, whose episodes call the stand-ins."""

    def prepare(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._motion, self._worlds = StandInMotion(rng), StandInWorlds(rng)
        self._player = Player(self._desk, StandInModel)

    def _ports(self, order: Play) -> tuple[Motion, Worlds]:
        return self._motion, self._worlds


class StandInModel:
    """Takes a permit for each call. Each episode's skills are drawn from the published workload."""

    def __init__(self, rules: Rules, gate: Gate) -> None:
        self._seed, self._gate = rules.seed, gate
        self._skills: dict[str, list[str]] = {}  # by episode
        rng, words = random.Random(rules.seed), _PHRASES.split()
        self._texts = [" ".join(rng.choices(words, k=_WORDS_PER_TEXT)) for _ in range(256)]

    async def ask(self, request: Request, occasion: Occasion) -> Reply:
        await self._gate.acquire(ask := Ask.of(request, occasion))
        text = self._answer(occasion)
        sent, received = ask.text_bytes // 4, len(text) // 4
        reply = Reply(
            text=text,
            usage={"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received},
            finish_reason="stop",
            fingerprint=SIMULATED_FINGERPRINT,
            simulated=True,
        )
        self._gate.settle(ask, reply)
        return served(reply, _instant())

    async def close(self) -> None:
        """There is no connection to close."""

    def _answer(self, at: Occasion) -> str:
        if at.episode not in self._skills:
            self._skills[at.episode] = workload.draw_episode(random.Random(f"{self._seed}/{at.episode}"))
        rng, final = random.Random(f"{self._seed}/{at.episode}/{at.step}"), _ACTIONS[self._skills[at.episode][at.step]]
        proposed: Action = actions.walk() if final.skill in _UNVERIFIED and rng.random() < _REPLACED else final
        if at.stage == "planner":
            names, fields = _PLAN_TEXTS, {"action_name": proposed.action_name, "additional_info": {}}
            return json.dumps({name: rng.choice(self._texts) for name in names} | fields)
        verdict = {"verdict": "accept" if proposed is final else "replace", "final_action_name": final.action_name}
        return json.dumps({name: rng.choice(self._texts) for name in _REVIEW_TEXTS} | verdict)


class StandInMotion:
    def __init__(self, rng: np.random.Generator) -> None:
        """Each step of an episode has data of its own, since repeated data would be cheaper to compress."""
        self._chunks = [
            Chunk(
                xb_world_75=_noise(rng, _FRAMES, 75),
                state=MotionState(_noise(rng, 5, 219), np.eye(3), rng.normal(size=3), 0.0),
                batch_size=1,
            )
            for _ in range(workload.MAX_STEPS)
        ]

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        return self._chunks[0].state, self._chunks[0].xb_world_75[0]

    async def generate(self, request: ChunkRequest) -> Chunk:
        return served(self._chunks[request.step], _instant())


class StandInWorlds:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._names = tuple(sorted(f"{rng.bytes(20).hex()}_:0000" for _ in range(LOOSE_OBJECTS)))
        self._resting = _noise(rng, LOOSE_OBJECTS, 7)
        self._png = rng.bytes(_PNG_BYTES)
        self._spawn = Spawn(
            poses=self._poses(1),
            object_names=self._names,
            object_ids=tuple(range(LOOSE_OBJECTS)),
            targets=self._names[:2],
            joint_count=_JOINTS,
            body_min_y=0.0,
            floor_hits=(0.0,),
            contacts=self._contacts(1),
            view=self._view(),
        )
        touching = [*zip(self._names[::2], self._names[1::2], strict=False)][:_PAIRS_PER_FRAME]
        pairs = [(frame, a, b) for frame in range(_FRAMES) for a, b in touching]
        self._steps = [
            Played(poses=self._poses(_FRAMES), contacts=self._contacts(_FRAMES), pairs=pairs, view=self._view())
            for _ in range(workload.MAX_STEPS)
        ]
        self._next: dict[int, int] = {}  # each open world's step

    async def open(self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool) -> Spawn:
        self._next[job_id] = 0
        return served(self._spawn, _instant())

    async def play(self, job_id: int, chunk: np.ndarray, render: bool) -> Played:
        self._next[job_id] += 1
        return served(self._steps[self._next[job_id] - 1], _instant())

    async def close(self, job_id: int) -> None:
        self._next.pop(job_id, None)

    def _poses(self, frames: int) -> Poses:
        objects = self._resting + _JITTER * _noise(self._rng, frames, LOOSE_OBJECTS, 7)
        return Poses(
            transl=_noise(self._rng, frames, 3),
            global_orient=_noise(self._rng, frames, 3),
            body_pose=_noise(self._rng, frames, _JOINTS, 3),
            object_position=objects[..., :3].copy(),
            object_rotation=objects[..., 3:].copy(),
        )

    def _contacts(self, frames: int) -> list[Contact]:
        """The feet are on the floor, and now and then a hand is on a loose object."""
        values = (0.01 * _noise(self._rng, frames * _CONTACTS_PER_FRAME, 2)).tolist()
        rows = [Contact(at // _CONTACTS_PER_FRAME, "left_ankle", "stage", False, *v) for at, v in enumerate(values)]
        if self._rng.random() < 0.1:
            rows[-1] = rows[-1]._replace(part="left_wrist", other=str(self._rng.choice(self._names)), dynamic=True)
        return rows

    def _view(self) -> View:
        x, y, z = self._rng.normal(size=3).tolist()
        return View(
            png=self._png,
            thumbnail=self._rng.bytes(_THUMBNAIL_BYTES),
            target_pixels=int(self._rng.integers(200)),
            root=(x, y, z),
            heading=0.0,
            body_points=self._rng.normal(size=(_JOINTS + 2, 3)),
            target_boxes=self._rng.normal(size=(2, 2, 3)),
        )


def _noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _instant() -> Service:
    return Service(now := time.monotonic(), now)
