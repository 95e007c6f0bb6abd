"""`bench driver`: the most steps a second that the driver can serve.

It is a real run with real episode hosts. The model, the motion server and the worlds are replaced by stand-ins that
answer at once, with records of the real size.
"""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from clawfleet.actors.episode_host import EpisodeHost
from clawfleet.actors.host_link import HostLink, RunJob
from clawfleet.actors.ray_setup import local_ray
from clawfleet.actors.rpc import HOST, ActorAddress, call_result, spawn, this_node
from clawfleet.bench import report
from clawfleet.driver.config import load_runs
from clawfleet.driver.launch import launch
from clawfleet.driver.main_loop import Driver, Fleet
from clawfleet.engine import workload
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.planner import pick_route
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import (
    Chunk,
    ChunkRequest,
    DriverClient,
    FleetError,
    JobFailure,
    JobResult,
    MotionPort,
    SimulatorPort,
)
from clawfleet.engine.runner import EpisodeRunner, Job
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.wire import SIMULATED_FINGERPRINT
from clawfleet.engine.vlm.retry import PermitSource
from clawfleet.engine.world.interface import Contact, Poses, Spawn, StepResult, View
from clawfleet.errors import InputError
from clawfleet.mock.settings import write_model_config
from clawfleet.utils.machine import cpu_seconds
from clawfleet.utils.timing import ServiceTime, report_service

LOOSE_OBJECTS = 65  # the median of the split's scenes
_FRAMES, _JOINTS = 15, 54
_CONTACTS_PER_FRAME = 8  # the recorded Habitat cases have 79 to 167 in a chunk
_PAIRS_PER_FRAME = 8  # of loose objects that rest on each other
_PNG_BYTES, _THUMBNAIL_BYTES = 200_000, 8_000
_JITTER = 2e-7  # Habitat lets no body sleep, so the last bits of a resting object's pose change in most frames
_PLANNER_FIELDS = ("visible_state", "mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning")
_VERIFIER_FIELDS = ("lane_observation", "reason")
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
# Among the steps that end in such a skill, the share in which the verifier put it in place of a proposed walk.
_REPLACED_SHARE = (
    workload.VERIFIED_SHARE * workload.OVERRIDE_SHARE / sum(map(workload.SKILL_SHARES.__getitem__, _UNVERIFIED))
)
_NO_ACTOR = ActorAddress("stand-in", None, 0.0)
_UNUSED_URL = "http://127.0.0.1:9/v1"  # nothing is ever sent to it


def measure(config: RunConfig, folder: Path | None) -> dict[str, Any]:
    """Runs every episode, and times the span from the first job to the last file.

    The run goes into a temporary folder inside `folder`, instead of `config.output`.
    """
    with ExitStack() as stack:
        try:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="clawfleet-bench-", dir=folder)))
        except OSError as error:
            raise InputError(f"--folder {folder}: {error.strerror}") from None
        model = write_model_config(_UNUSED_URL, scratch, model="stand-in", revision="none", response_format=None)
        config = replace(config, output=scratch / "run", model_config=model)
        fleet = _HostFleet(config.seed)
        (run,) = launch(*load_runs([config]), make_fleet=fleet.open)
        if not run.complete:
            raise FleetError(str(run.cause))
        written = sum(path.stat().st_size for path in run.output.rglob("*") if path.is_file())
    driver, (began, ended), steps = fleet.driver, fleet.clocks, run.health["steps"]
    driver_s = ended.driver_cpu_s - began.driver_cpu_s
    return {
        "steps_per_s": steps / (ended.wall_s - began.wall_s),
        "cpu_ms_per_step": {
            "driver": 1e3 * driver_s / steps,
            "event_loop": 1e3 * (ended.loop_cpu_s - began.loop_cpu_s) / steps,
            "others": 1e3 * (ended.all_cpu_s - began.all_cpu_s - driver_s) / steps,
        },
        "workload": {
            "episodes": len(driver.jobs),
            "concurrency": driver.concurrency,
            "hosts": driver.sizes.hosts,
            "steps": steps,
            "calls": run.health["calls"],
            "loose_objects": LOOSE_OBJECTS,
            "bytes_per_step": round(written / steps),
            "folder": str(scratch.parent),
            "seed": config.seed,
        },
        **report.machine_info("ray", "numpy"),
    }


def describe(result: dict[str, Any]) -> str:
    work, cpu = result["workload"], result["cpu_ms_per_step"]
    rows = [
        ["process", "CPU ms a step"],
        ["the driver", f"{cpu['driver']:.2f}"],
        ["  of which its event loop", f"{cpu['event_loop']:.2f}"],
        ["hosts and Ray", f"{cpu['others']:.2f}"],
    ]
    return (
        f"{report.heading(result)}\n"
        f"{work['episodes']:,} episodes, {work['concurrency']:,} live; {work['steps']:,} steps and {work['calls']:,} "
        f"calls; {work['bytes_per_step'] / 1e3:.0f} KB a step written under {work['folder']}\n\n"
        f"{report.table(rows)}\n\n"
        f"The driver served {result['steps_per_s']:.0f} steps a second."
    )


class _Clocks(NamedTuple):
    wall_s: float
    loop_cpu_s: float
    driver_cpu_s: float
    all_cpu_s: float

    @classmethod
    def now(cls) -> "_Clocks":
        """Call it on the driver's event loop, whose thread's CPU time it reads."""
        return cls(time.monotonic(), time.thread_time(), time.process_time(), cpu_seconds())


class _HostFleet:
    """A `Fleet` of episode hosts on Ray, which are linked to the driver as in any run. It has no other actor."""

    def __init__(self, seed: int) -> None:
        self.clocks: list[_Clocks] = []  # when the hosts were up, and when the last episode was published
        self.waiting: Counter[str] = Counter()
        self._seed = seed
        self._links: list[HostLink] = []

    def open(self, driver: Driver, stack: ExitStack) -> Fleet:
        stack.enter_context(local_ray())
        self.driver = driver
        return self

    async def start(self, driver: DriverClient) -> None:
        hosts = [spawn(StandInHost, this_node()) for _ in range(self.driver.sizes.hosts)]
        await asyncio.gather(*(call_result(host.prepare.remote(self._seed), HOST) for host in hosts))
        self._links = [HostLink(host, driver, lambda job_id: None) for host in hosts]
        self.clocks.append(_Clocks.now())

    def slots(self) -> dict[int, int]:
        return {0: self.driver.sizes.concurrency}

    def server_of(self, simulator: int) -> int:
        return 0

    async def run_job(self, job: Job, simulator: int) -> JobResult:
        link = min(self._links, key=lambda link: len(link.jobs))
        result = await link.submit(RunJob(job, job.job_id, _NO_ACTOR, _NO_ACTOR))
        # A lost host is not replaced, so the job is not tried again.
        return JobFailure(result.cause) if isinstance(result, JobFailure) else result

    def report(self) -> dict[str, Any]:
        return {"renderers": [], "motion_checks": []}

    async def close(self) -> None:
        self.clocks.append(_Clocks.now())
        await asyncio.gather(*(link.close() for link in self._links))


class StandInHost(EpisodeHost):
    """A real episode host, whose episodes call the stand-ins."""

    def prepare(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._motion, self._worlds = StandInMotion(rng), StandInWorlds(rng)
        self._runner = EpisodeRunner(self._driver, StandInModel)

    def _ports(self, order: RunJob) -> tuple[MotionPort, SimulatorPort]:
        return self._motion, self._worlds


class StandInModel:
    """Takes a permit for each call, as a real client does. Its skills are drawn from the published workload."""

    def __init__(self, job: Job, permits: PermitSource) -> None:
        self._seed, self._permits = job.input.seed, permits
        self._skills: dict[str, list[str]] = {}  # by episode
        rng, words = random.Random(job.input.seed), _PHRASES.split()
        self._texts = [" ".join(rng.choices(words, k=_WORDS_PER_TEXT)) for _ in range(256)]

    async def ask(self, request: Request, context: RequestContext) -> Reply:
        await self._permits.acquire(info := RequestInfo.of(request, context))
        text = self._answer(context)
        sent, received = info.text_bytes // 4, len(text) // 4
        reply = Reply(
            text=text,
            usage={"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received},
            finish_reason="stop",
            fingerprint=SIMULATED_FINGERPRINT,
            simulated=True,
        )
        self._permits.settle(info, reply)
        return report_service(reply, _zero_service_time())

    async def close(self) -> None:
        """There is no connection to close."""

    def _answer(self, at: RequestContext) -> str:
        if at.episode not in self._skills:
            self._skills[at.episode] = workload.draw_episode(random.Random(f"{self._seed}/{at.episode}"))
        rng, final = random.Random(f"{self._seed}/{at.episode}/{at.step}"), _ACTIONS[self._skills[at.episode][at.step]]
        proposed: Action = actions.walk() if final.skill in _UNVERIFIED and rng.random() < _REPLACED_SHARE else final
        if at.stage == "planner":
            names, fields = _PLANNER_FIELDS, {"action_name": proposed.action_name, "additional_info": {}}
            return json.dumps({name: rng.choice(self._texts) for name in names} | fields)
        verdict = {"verdict": "accept" if proposed is final else "replace", "final_action_name": final.action_name}
        return json.dumps({name: rng.choice(self._texts) for name in _VERIFIER_FIELDS} | verdict)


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
        return report_service(self._chunks[request.step], _zero_service_time())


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
            StepResult(poses=self._poses(_FRAMES), contacts=self._contacts(_FRAMES), pairs=pairs, view=self._view())
            for _ in range(workload.MAX_STEPS)
        ]
        self._next: dict[int, int] = {}  # each open world's step

    async def open(self, job_id: int, *args: Any) -> Spawn:
        self._next[job_id] = 0
        return report_service(self._spawn, _zero_service_time())

    async def step(self, job_id: int, *args: Any) -> StepResult:
        self._next[job_id] += 1
        return report_service(self._steps[self._next[job_id] - 1], _zero_service_time())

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


def _zero_service_time() -> ServiceTime:
    return ServiceTime(now := time.monotonic(), now)
