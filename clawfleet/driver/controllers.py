"""Chooses the controller of each run whose agent does not run on the episode hosts."""

from collections.abc import Sequence

from clawfleet.driver.admission import AdmissionController
from clawfleet.driver.policy import PolicyController, open_policy
from clawfleet.driver.remote import AgentController
from clawfleet.driver.run_state import RunState


def open_controllers(
    states: Sequence[RunState], admissions: Sequence[AdmissionController]
) -> list[AgentController | None]:
    policies: dict[int, PolicyController] = {}
    return [open_policy(state, policies) for state in states]
