"""How often the estimate's interval holds what a run then costs: `python -m clawfleet.bench.coverage`.

The real agent talks to the simulated provider's reply function. That never looks at an image, so no world is needed.
"""

import asyncio
import random
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from clawfleet.driver.estimate import Forecaster
from clawfleet.driver.forecast import EpisodeUsage
from clawfleet.engine.agent.decision import RequestStage
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.vlm.usage import Price
from clawfleet.engine.world.interface import View
from clawfleet.mock.replies import MockReply, MockRequest
from clawfleet.mock.settings import write_model_config

PRICE = Price(input=2, output=10)

_SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "history 0": {"history": 0},
    "history 50, 5 images": {"history": 50, "images": 5},
    "no verifier": {"verifier": False},
}
# Episodes, and the step at which they are cut short.
_PILOTS = {"none": (0, 0), "5": (5, 100), "20": (20, 100), "20, cut at step 15": (20, 15)}


class SpendHistory(NamedTuple):
    spends: list[Spend]  # an episode's total after each step
    stopped: bool

    def until(self, step: int) -> EpisodeUsage:
        steps, finished = min(step, len(self.spends)), step >= len(self.spends)
        stopped = finished and self.stopped
        return EpisodeUsage(steps=steps, stopped=stopped, finished=finished, spend=self.spends[steps - 1])


class _InProcessProvider:
    def __init__(self, rng: random.Random) -> None:
        self.spend = Spend()
        self._rng = rng

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image_url"} for part in request]
        answer = MockReply.to(MockRequest.of("simulated", parts, None, marked=False), "simulated", self._rng, None)
        reply = Reply(text=answer.text, usage=answer.totals)
        self.spend += Spend.of_reply(reply, len(answer.question.prompt), PRICE)
        return reply

    async def pause(self, seconds: float) -> None:
        """Returns at once, since there is no server to wait for."""


def simulated_task(folder: Path, **settings: Any) -> HumanClawTask:
    # Nothing is ever sent to this address.
    path = write_model_config("http://127.0.0.1:1/v1", folder, model="simulated", response_format=None)
    return HumanClawTask(RunConfig(output=folder / "run", model_config=path, episodes="builtin:1218", **settings))


async def simulate_episodes(task: HumanClawTask, count: int, rng: random.Random) -> list[SpendHistory]:
    histories, config, view = [], task.episode_config(), cast(View, SimpleNamespace(depth=None, senses=None, png=b""))
    for episode in task.episodes[:count]:
        provider, spends, stopped = _InProcessProvider(rng), list[Spend](), False
        agent = config.planner(provider, episode.object_category, split_prefix=False)
        while len(spends) < task.max_steps and not stopped:
            stopped = (await agent.decide(view)).action.is_stop
            spends.append(provider.spend)
        histories.append(SpendHistory(spends, stopped))
    return histories


def coverage(
    task: HumanClawTask,
    pool: Sequence[SpendHistory],
    episodes: int,
    pilot: tuple[int, int],
    runs: int,
    rng: random.Random,
) -> tuple[float, float]:
    """The share of runs whose cost lay in the interval, and its median relative width. Episodes come from `pool`."""
    assert task.model
    forecaster, (count, cut), covered, widths = Forecaster(task, task.model, PRICE), pilot, 0, []
    for _ in range(runs):
        run = rng.choices(pool, k=episodes)
        usage = [history.until(cut) for history in run[:count]] + [EpisodeUsage()] * (episodes - count)
        dollars, truth = forecaster.estimate(usage, 1).in_all.dollars, sum(c.spends[-1].dollars or 0 for c in run)
        assert dollars
        covered += dollars.low <= truth <= dollars.high
        widths.append((dollars.high - dollars.low) / truth)
    return covered / runs, statistics.median(widths)


def main() -> None:
    print(f"| pilot | {' | '.join(_PILOTS)} |")
    for name, settings in _SETTINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            task, rng = simulated_task(Path(folder), **settings), random.Random(name)
            pool = asyncio.run(simulate_episodes(task, 300, rng))
            results = [coverage(task, pool, 100, pilot, 200, rng) for pilot in _PILOTS.values()]
        print(f"| {name} | {' | '.join(f'{share:.1%}, {width:.2f}' for share, width in results)} |", flush=True)


if __name__ == "__main__":
    main()
