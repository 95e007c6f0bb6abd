"""What a host and the driver say to each other. Each side sends all that it has at once."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from clawfleet.engine.job import Failure, Job
from clawfleet.engine.timing import Service, Span
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request

HOST, SERVER, SIMULATOR = "episode host", "motion server", "simulator"


@dataclass(frozen=True)
class Acquire:
    ticket: int
    run_id: int
    ask: Ask


@dataclass(frozen=True)
class Relay:
    ticket: int
    run_id: int
    request: Request
    occasion: Occasion


@dataclass(frozen=True)
class Settle:
    run_id: int
    ask: Ask
    outcome: Reply | Fault | None


@dataclass(frozen=True)
class Keep:
    ticket: int
    run_id: int
    ask: Ask
    reply: Reply


@dataclass(frozen=True)
class StopModel:
    run_id: int
    cause: str


@dataclass(frozen=True)
class Store:
    ticket: int
    job_id: int
    record: bytes
    ends_step: bool


@dataclass(frozen=True)
class Ended:
    job_id: int
    failure: Failure | None


@dataclass(frozen=True)
class Drift:
    job_id: int
    metres: float


@dataclass(frozen=True)
class Waiting:
    """A host's live episodes, by what they wait on."""

    counts: Counter[str]


@dataclass(frozen=True)
class Address:
    post: str
    actor: Any
    ahead_s: float  # its node's clock, of the driver's and the hosts'


@dataclass(frozen=True)
class Play:
    job: Job
    attempt: int  # unlike the job's id, new each time that it is played; names its world
    server: Address
    simulator: Address


@dataclass(frozen=True)
class Answer:
    """A permit, a reply or an acknowledgement, or the reason for its refusal."""

    ticket: int
    error: Exception | None
    value: Any = None
    service: Service | None = None


Question = Acquire | Relay | Keep | Store  # each gets an `Answer`
ToDriver = Question | Settle | StopModel | Ended | Drift | Waiting | Span
