import json
import random
from types import SimpleNamespace

import pytest

from clawfleet.bench.driver import StandInModel, describe, measure
from clawfleet.engine import workload
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.vlm.messages import RequestContext
from clawfleet.errors import InputError


def test_a_short_run_writes_records_of_real_size_and_leaves_nothing(tmp_path):
    figures = measure(RunConfig(output="", episodes="builtin:3", concurrency=2, max_steps=4), tmp_path)
    work, cpu = figures["workload"], figures["cpu_ms_per_step"]
    assert (work["episodes"], work["concurrency"], work["steps"]) == (3, 2, 12) and 12 < work["calls"] < 24
    assert work["bytes_per_step"] > 80_000 and cpu["driver"] > cpu["event_loop"] > 0
    assert f"{figures['steps_per_s']:.0f} steps a second" in describe(figures) and json.dumps(figures)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_folder_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"--folder .*absent: No such file"):
        measure(RunConfig(output="", episodes="builtin:1"), tmp_path / "absent")


async def test_the_stand_in_model_leads_the_real_agent_through_the_published_workload():
    async def acquire(info):
        return 0

    permits = SimpleNamespace(acquire=acquire, settle=lambda info, reply: None)
    model = StandInModel(SimpleNamespace(input=SimpleNamespace(seed=0)), permits)
    decisions = []
    for episode in map(str, range(20)):

        async def ask(stage, request, episode=episode, first=len(decisions)):  # noqa: B008
            return await model.ask(request, RequestContext(episode=episode, step=len(decisions) - first, stage=stage))

        agent = PlannerAgent(SimpleNamespace(ask=ask), "Find a bed.", backoff_s=0)
        for skill in workload.draw_episode(random.Random(f"0/{episode}")):
            decisions.append(await agent.decide(SimpleNamespace(depth=None, senses=None, png=b"")))
            assert decisions[-1].action.skill == skill
    verified = sum(decision.route is not None for decision in decisions) / len(decisions)
    assert verified == pytest.approx(workload.VERIFIED_SHARE, abs=0.04)
