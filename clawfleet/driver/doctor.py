"""`clawfleet doctor`: makes every check of what a run needs, including the slow ones, and reports each result.

A check that fails does not stop the others. Each endpoint of the model gets two requests: a test image, which shows
whether the model can see, and the largest request that the run could make.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal

import numpy as np
import uvloop

from clawfleet.driver.config import RunSpec, check_ray
from clawfleet.driver.launch import disk_bytes
from clawfleet.driver.model_servers import LOG_FILE, running_server
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.driver.resume import manifest_for
from clawfleet.driver.world_check import check_world_in_subprocess
from clawfleet.engine.agent.actions import walk
from clawfleet.engine.agent.parsers import after_thinking
from clawfleet.engine.motion import frames
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.ports import ChunkRequest, EpisodeError, FleetError
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm.checks import describe_server, each_endpoint, flaw_of, is_named_model, truncated_prompt_tokens
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, FaultKind
from clawfleet.engine.vlm.messages import Image, Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.engine.vlm.usage import normalize_usage
from clawfleet.engine.world.camera import EGO_SIZE, encode_png
from clawfleet.errors import InputError
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.markup import printable

COLORS = {"red": (230, 20, 20), "green": (20, 170, 40), "blue": (20, 50, 230), "yellow": (250, 230, 20)}
# It names no colour, so that an echo cannot pass; it names JSON, which some servers' JSON mode demands.
_QUESTION = 'The image has two halves, each of one colour. Name both colours, in JSON: {"left": "...", "right": "..."}'

CheckStatus = Literal["ok", "warning", "failed", "skipped"]
CheckResult = tuple[CheckStatus, str]
Checks = dict[str, Callable[[Any], CheckResult]]  # by name; each takes the task

_RETRY_DEADLINE_S = 10.0
_QUEUE_TIMEOUT_S = 120.0  # a run waits far longer for a file queue's worker

_ADVICE: dict[FaultKind, str] = {
    "transient": "check the URL, and that the server is up",
    "timeout": "check that the server is not overloaded, or raise timeout_s",
    "throttled": "wait, or ask the provider for a higher limit",
    "auth": "check the key",
    "quota": "add credit, or wait for the quota to renew",
    "config": "check the URL, model and the request settings, and that the model takes images",
    "request": "lower max_tokens, and check that the model takes images",
}
_QUEUE_ADVICE: dict[FaultKind, str] = {
    "transient": "check that queue_dir can be written, and the worker's log",
    "timeout": "start a worker on queue_dir",
    "config": "check that queue_dir can be written, and the worker's log",
}
_SMALLER = "lower --history, --images or max_tokens"
_LARGEST_ADVICE: dict[FaultKind, str] = {
    "throttled": f"it may be more than the limit on tokens a minute: ask for a higher one, or {_SMALLER}",
    "timeout": f"raise timeout_s, or {_SMALLER}",
    "config": f"let the server take this many images and tokens (vLLM: --limit-mm-per-prompt), or {_SMALLER}",
    "request": f"long episodes would be left unfinished: raise the context (vLLM: --max-model-len) or the limit on "
    f"tokens a minute, or {_SMALLER}",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    status: CheckStatus
    detail: str


def check_run(config: RunConfig) -> Iterator[Finding]:
    task = HumanClawTask(config)
    check_ray(config)
    return _run_checks(task, _fleet_checks(task) | _agent_checks(task) | {"disk": _disk, "output": _output})


def check_sweep(runs: Sequence[RunSpec]) -> Iterator[Finding]:
    """Checks what the runs share once, and each combination of model and setting once, whatever the seeds."""
    yield from _run_checks(runs[0].task, _fleet_checks(runs[0].task))
    for task, _, label in runs:
        checks = _agent_checks(task) if task.config.seed == runs[0].task.config.seed else {}
        for finding in _run_checks(task, checks | {"output": _output}):
            yield replace(finding, detail=f"{label}: {finding.detail}")
    yield from _run_checks(runs[0].task, {"disk": partial(_disk, runs=len(runs))})


def _fleet_checks(task: Task) -> Checks:
    if not isinstance(task, HumanClawTask):  # it has no motion model or world to try
        return {}
    checks: Checks = {"episodes": _episodes, "devices": _devices}
    if not task.generated:
        checks |= {"habitat": _habitat, "scenes": _scenes}
    try:
        gpus = () if task.generated else task.gpus
        checks |= {f"frame, GPU {gpu}": partial(_frame, place) for place, gpu in enumerate(gpus)}
        checks |= {} if gpus else {"frame": partial(_frame, 0)}
    except InputError:
        pass  # `devices` reports it
    return checks | {"weights": _weights}


def _agent_checks(task: Task) -> Checks:
    checks: Checks = {"prompts": _prompts} if isinstance(task, HumanClawTask) and task.config.agent == "planner" else {}
    try:
        return checks | (model_checks(task.model) if task.model else {})
    except InputError as error:
        return checks | {"model": partial(_raise, error)}


def _run_checks(task: Task, checks: Checks) -> Iterator[Finding]:
    """Makes each check. One that raises the same error as an earlier one is reported as skipped."""
    causes: dict[str, str] = {}
    for name, check in checks.items():
        status: CheckStatus
        try:
            status, detail = check(task)
        except (InputError, FleetError, EpisodeError) as error:
            first = causes.setdefault(str(error), name)
            status = "failed" if first == name else "skipped"
            detail = str(error) if first == name else f"needs the {first} check to pass"
        yield Finding(name, status, printable(detail))


def _episodes(task: HumanClawTask) -> CheckResult:
    source = "the generated split" if task.generated else f"profile {task.release.profile_file}"
    return "ok", f"{len(task.episodes):,} of {source}"


def _devices(task: HumanClawTask) -> CheckResult:
    if task.without_gpu:
        return "warning", "PyTorch sees no GPU, so a run will be slow; if there is one, install a CUDA build of PyTorch"
    return "ok", f"{usable_cpus()} cores, {len(task.gpus)} GPUs; motion on {task.device}"


def _habitat(task: HumanClawTask) -> CheckResult:
    task.check_habitat_installed()
    return "ok", "installed; a frame check also tests its patch"


def _scenes(task: HumanClawTask) -> CheckResult:
    habitat, _ = task.habitat, task.inputs  # reading `inputs` checks the meshes
    assert habitat
    scenes = len({episode.scene_id for episode in task.episodes})
    return "ok", f"every mesh of the body and of the {scenes} in use from {habitat.dataset}"


def _frame(simulator: int, task: HumanClawTask) -> CheckResult:
    from clawfleet.engine.motion.weights import load_weights

    task.check_habitat_installed()
    episode, _ = task.episodes[0], task.scenes  # reading `scenes` checks their files
    _, pose = frames.initial_state(load_weights(load_manifest(BUNDLED)).seed, episode.init_offset, episode.init_yaw)
    frame = Path(mkdtemp(prefix="clawfleet-doctor-"), "frame.png")  # kept, for the user to look at
    return "ok", check_world_in_subprocess(task.world_on(simulator), episode, pose, frame)


def _weights(task: HumanClawTask) -> CheckResult:
    from clawfleet.engine.generator import MotionGenerator

    episode = task.episodes[0]
    try:
        generator = MotionGenerator(task.motion(threads=1))
        state, _ = generator.begin(episode)
        (chunk,) = generator.generate([ChunkRequest(seed=0, episode_key="", step=0, action=walk(), state=state)])
    except RuntimeError as error:  # such as a full GPU
        return "failed", f"{error}; free {task.device}, or choose another --device"
    if isinstance(chunk, EpisodeError):
        return "failed", f"{chunk}; check the weights, or try --precision float32"
    return "ok", f"{task.weights.name} has its hashes, and made a chunk on {task.device}"


def _prompts(task: HumanClawTask) -> CheckResult:
    task.check_wording()
    if task.prompts and (drift := task.prompts.drift()):
        return "warning", f"{', '.join(drift)}: not the paper's wording; check out commit 13a8b6d of the release"
    return "ok", "your templates" if task.templates else "the paper's" if task.prompts else "built in"


def _raise(error: InputError, task: Task) -> CheckResult:
    raise error


def _disk(task: Task, runs: int = 1) -> CheckResult:
    needed, free = disk_bytes(task, task.episodes * runs)
    sizes = f"up to {max(needed / 1e9, 0.01):.2f} GB needed, {free / 1e9:.1f} GB free"
    return ("ok", sizes) if needed <= free else ("failed", f"{sizes}; make room, or choose another --output")


def _output(task: Task) -> CheckResult:
    if differences := manifest_for(task).differences:
        return "ok", f"{task.output}; not comparable with the paper: {', '.join(differences)}"
    return "ok", f"{task.output}; comparable with the paper"


def model_checks(model: ModelConfig) -> Checks:
    """The two checks of each endpoint. With several endpoints, their names are numbered from 1."""
    if model.serve:
        served = _ServedChecks(model)
        return {"server": served.check_start, "model": served.check_vision, "largest": served.check_largest_request}
    checks: Checks = {}
    for number, config in enumerate(each_endpoint(model), 1):
        endpoint = _EndpointChecks(config)
        suffix = f" {number}" if model.endpoint_count > 1 else ""
        checks[f"model{suffix}"] = endpoint.check_vision
        checks[f"largest{suffix}"] = partial(endpoint.check_largest_request, f"model{suffix}")
    return checks


class _ServedChecks:
    """Starts the server of a config with `serve`, makes the checks of an endpoint, and stops it after the last."""

    def __init__(self, model: ModelConfig) -> None:
        self._model, self._running = model, ExitStack()
        self._endpoint: _EndpointChecks | None = None

    def check_start(self, task: Task) -> CheckResult:
        log = Path(mkdtemp(prefix="clawfleet-doctor-"), LOG_FILE)  # kept, for the user to look at
        with ExitStack() as stack:
            model = stack.enter_context(running_server(self._model, log, task.resources))
            try:
                server = uvloop.run(describe_server(model))
            except Fault as fault:
                return "failed", f"{fault}; see {log}"
            self._endpoint, self._running = _EndpointChecks(model), stack.pop_all()
        weights = ", ".join(map(str, server["weights"])) or "unknown"
        return "ok", f"started; version {server['version'] or 'unknown'}; weights {weights}; its log is {log}"

    def check_vision(self, task: Task) -> CheckResult:
        return self._endpoint.check_vision(task) if self._endpoint else ("skipped", "needs the server check to pass")

    def check_largest_request(self, task: Task) -> CheckResult:
        with self._running:
            if not self._endpoint:
                return "skipped", "needs the server check to pass"
            return self._endpoint.check_largest_request("model", task)


class _EndpointChecks:
    def __init__(self, model: ModelConfig) -> None:
        queue = model.backend == "filesystem_queue"
        limits = {"retry_deadline_s": min(model.retry_deadline_s, _RETRY_DEADLINE_S)}
        if queue:
            limits["timeout_s"] = min(model.timeout_s, _QUEUE_TIMEOUT_S)
        self._model = model.model_copy(update=limits)
        self._advice = _ADVICE | (_QUEUE_ADVICE if queue else {})
        self._answered = False

    def check_vision(self, task: Task) -> CheckResult:
        shown = random.sample(list(COLORS), 2)
        halves = np.array([[COLORS[name] for name in shown]], np.uint8)
        image = halves.repeat(EGO_SIZE, axis=0).repeat(EGO_SIZE // 2, axis=1)
        reply = uvloop.run(self._ask((_QUESTION, Image(encode_png(image)))))
        if isinstance(reply, Fault):
            return "failed", f"{reply}; {self._advice[reply.kind]}"
        self._answered = True
        checks_name = reply.model and "model_name" not in self._model.skip_checks
        if checks_name and not uvloop.run(is_named_model(self._model, reply.model or "")):
            return "failed", f"the config names {self._model.model}, but the server answers as {reply.model!r:.200}"
        if reply.simulated:
            return "warning", "the simulated provider answered, and it never looks at the image"
        if set(re.findall("[a-z]+", after_thinking(reply.text).lower())) & set(COLORS) == set(shown):
            return "ok", f"{self._model.model} read a test image in {reply.latency_s:.1f} s"
        blind = "check that the model takes images and that the server sends them"
        advice = "raise max_tokens" if reply.truncated else blind
        return "failed", f"shown {' and '.join(sorted(shown))}, the model said {reply.text[:120]!r}; {advice}"

    def check_largest_request(self, first_check: str, task: Task) -> CheckResult:
        if not self._answered:
            return "skipped", f"needs the {first_check} check to pass"
        if not task.has_known_requests:
            return "skipped", "only the planner's requests are known before a run"
        request = task.largest_request()
        info, reply = RequestInfo.of(request, RequestContext()), uvloop.run(self._ask(request))
        size = f"{info.text_bytes / 1000:.0f} kB of text and {info.images} image{'s' * (info.images != 1)}"
        if isinstance(reply, Fault):
            return "failed", f"{size}: {reply}; {(self._advice | _LARGEST_ADVICE)[reply.kind]}"
        if usage := normalize_usage(reply.usage):
            size = f"{size} ({usage.input_tokens:,} tokens)"
        if truncated_prompt_tokens(self._model, info.text_bytes, reply):
            return "failed", f"{size}: too few, so the server shortens prompts; raise its context length"
        if reply.truncated:
            return "warning", f"{size}: the answer was cut short; raise max_tokens, or the server's context"
        if flaw_of(self._model, reply, request) == "no_tool_call":
            return "warning", f"{size}: the answer called no tool; check the server's tool-call parser"
        return "ok", f"{size} answered in {reply.latency_s:.1f} s"

    async def _ask(self, request: Request) -> Reply | Fault:
        limiter = _FailFastLimiter(self._model)
        client = RetryingClient(self._model, limiter)
        try:
            return await client.ask(request)
        except Fault as fault:
            return limiter.fault or fault
        finally:
            await client.close()


class _FailFastLimiter(RateLimiter):
    """Stops at the first timeout, and remembers the last fault, which the stop would otherwise hide."""

    fault: Fault | None = None

    def settle(self, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        if isinstance(outcome, Fault):
            self.fault = outcome
            if outcome.kind == "timeout":
                self.stop(outcome.message)
        super().settle(info, outcome)
