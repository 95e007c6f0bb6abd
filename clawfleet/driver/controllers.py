"""Chooses the controller of each run whose agent does not run on the episode hosts."""

from collections.abc import Sequence

from clawfleet.driver.admission import AdmissionController
from clawfleet.driver.outside.controller import OutsideController
from clawfleet.driver.outside.services import AgentServices
from clawfleet.driver.policy import PolicyController, open_policy
from clawfleet.driver.remote import AgentController
from clawfleet.driver.run_state import RunState
from clawfleet.engine.tasks.humanclaw import HumanClawTask


def open_controllers(
    states: Sequence[RunState], admissions: Sequence[AdmissionController]
) -> list[AgentController | None]:
    policies: dict[int, PolicyController] = {}
    controllers: list[AgentController | None] = [open_policy(state, policies) for state in states]
    tasks = ((run_id, state.task) for run_id, state in enumerate(states))
    if outside := {run_id: task.outside for run_id, task in tasks if isinstance(task, HumanClawTask) and task.outside}:
        services = AgentServices(max(agent.port for agent in outside.values()))
        for run_id, agent in outside.items():
            controllers[run_id] = OutsideController(agent, run_id, states[run_id], admissions[run_id], services)
    return controllers
