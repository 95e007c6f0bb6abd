"""How a local policy's observations are batched."""

import asyncio
from types import SimpleNamespace

import pytest

from clawfleet import Choice
from clawfleet.driver.policy import PolicyController
from clawfleet.engine.agent.custom import EpisodeBrief
from clawfleet.engine.agent.loading import find_agent
from clawfleet.engine.ports import EpisodeError
from tests.engine.agent.scripted import view


class Turner:
    max_batch = 4

    def __init__(self, answer=lambda choices: choices):
        self.batches, self.answer = [], answer

    def act_batch(self, observations):
        self.batches.append([each.episode for each in observations])
        print("deciding")
        return self.answer([Choice(f"Turn<left><{10 + each.seed}>") for each in observations])


async def decide_together(policy, episodes, log):
    controller = PolicyController(find_agent(policy), log.append)
    await controller.start(None)

    def job(number):
        brief = EpisodeBrief(key=f"e{number}", goal="Find a bed.", seed=number)
        return SimpleNamespace(job_id=number, run_id=0, episode=None, input=SimpleNamespace(brief=lambda _: brief))

    jobs = (controller.run_job(job(n), lambda job: controller.decide(job.job_id, 0, view())) for n in range(episodes))
    try:
        return await asyncio.gather(*jobs, return_exceptions=True)
    finally:
        await controller.close()


async def test_waiting_episodes_share_a_call_and_each_gets_its_own_choice():
    policy, log = Turner(), []
    decisions = await decide_together(policy, 6, log)
    assert [decision.action.cond for decision in decisions] == [10, 11, 12, 13, 14, 15]
    assert policy.batches == [["0/e0", "0/e1", "0/e2", "0/e3"], ["0/e4", "0/e5"]]
    assert "".join(log) == "deciding\n" * 2


def cancelled(choices):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda choices: choices[1:], "not 4 of clawfleet.Choice"),
        (lambda choices: 1 / 0, "ZeroDivisionError at"),
        (cancelled, "CancelledError at"),
    ],
)
async def test_a_failed_batch_fails_its_own_episodes_only(answer, cause):
    outcomes = await decide_together(Turner(lambda choices: answer(choices) if len(choices) == 4 else choices), 5, [])
    assert all(isinstance(each, EpisodeError) and cause in str(each) for each in outcomes[:4])
    assert outcomes[4].action.cond == 14
