"""The same episodes through clawfleet's own loop, with the release's chunks in place of the motion model's."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clawfleet.actors.in_process import LocalSimulator
from clawfleet.engine.agent.decision import RequestStage
from clawfleet.engine.episode import run_episode
from clawfleet.engine.generator import MotionGenerator
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.ports import Chunk, ChunkRequest, EpisodeError
from clawfleet.engine.records import Call, EpisodeLog, Record, Start, Step
from clawfleet.engine.runner import EpisodeContext, Job
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.verify.release_side import USAGE, ReleaseTrace

_AT_ONCE = 3


@dataclass
class MirroredEpisode:
    """One episode's model, motion and journal ports. Ours are noted, and the release's are passed on."""

    job: Job
    replies: list[str]
    theirs: ReleaseTrace
    their_motion: dict[str, np.ndarray]  # their trajectory_before.npz
    generator: MotionGenerator
    requests: list[tuple[str, bytes]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # each made from the release's state before it
    cut_short: str | None = None

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        prompt = "".join(part for part in request if isinstance(part, str))
        (image,) = (part for part in request if isinstance(part, Image))
        text = (self.replies[len(self.requests) :] or ["{}"])[0]
        self.requests.append((prompt, image.png))
        reply, step = Reply(text=text, usage=USAGE), len(self.log.steps)
        attempt = sum((call.step, call.stage) == (step, stage) for call in self.log.calls)
        call = Call(step=step, stage=stage, attempt=attempt, prompt_chars=len(prompt), prompt_sha256="", reply=reply)
        self.log.calls.append(call)
        return reply

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(0)

    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        self.first_state, self.first_pose = self.generator.begin(episode)
        return self.theirs.states[0], self.their_motion["initial_xb_world_75"]

    async def generate(self, request: ChunkRequest) -> Chunk:
        step = request.step
        if step + 1 >= len(self.theirs.states):
            raise EpisodeError(f"the release moved only {step} times")
        (ours,) = self.generator.generate([request])
        if isinstance(ours, EpisodeError):
            raise ours
        self.chunks.append(ours)
        rows = self.their_motion["xb_world_75"][step * FUTURE :][:FUTURE]
        return Chunk(xb_world_75=rows, state=self.theirs.states[step + 1], batch_size=1)

    async def append(self, record: Record) -> None:
        if isinstance(record, Start):
            self.log = EpisodeLog(record)
        elif isinstance(record, Step):
            self.log.steps.append(record)
        await asyncio.sleep(0)  # the episodes take turns, as in a simulator actor

    async def end_step(self) -> None:
        """HumanCLAW ends each step with a record instead."""

    def drifted(self, metres: float) -> None:
        raise AssertionError("a twin is never resumed")


async def run_mirrored_episodes(twins: Sequence[MirroredEpisode], habitat: HabitatSetup) -> None:
    """With sharing, a few at once, scene by scene: so a studio is reused, and one is dropped while another draws."""
    simulator = WorldSimulator(habitat)
    worlds, room = LocalSimulator(simulator), asyncio.Semaphore(_AT_ONCE if habitat.sharing else 1)

    async def play_one(twin: MirroredEpisode) -> None:
        async with room:
            try:
                context = EpisodeContext(model=twin, journal=twin, motion=twin, simulator=worlds)
                await run_episode(twin.job, context, twin.job.input.make_agent(twin.job.episode, twin))
            except EpisodeError as error:
                if not hasattr(twin, "log"):
                    raise
                twin.cut_short = str(error)
            finally:
                await worlds.close(twin.job.job_id)

    try:
        await asyncio.gather(*map(play_one, sorted(twins, key=lambda twin: twin.job.episode.scene_id)))
    finally:
        simulator.shut_down()
