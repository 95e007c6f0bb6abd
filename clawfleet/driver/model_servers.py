"""Runs the servers of the models whose configs have `serve`: in turn as the GPUs allow, and again when one dies.

A model's ports and key are chosen once for the launch, and written into each run's `task.model`. So everything else
treats such a model like any other with several base URLs. Its rate limiter keeps an endpoint closed while no server is
ready there. `schedulers/gpus.py` has the GPU policy.
"""

import asyncio
import logging
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvloop

from clawfleet.driver.admission import AdmissionController, wait_through_cancel
from clawfleet.driver.config import LaunchOptions, RunSpec
from clawfleet.driver.run_state import RunState
from clawfleet.driver.server_monitor import ServerMonitor
from clawfleet.driver.server_process import POLL_S, ServerFailure, ServerProcess, visible_gpus, with_address
from clawfleet.engine.tasks.base import Resources, Task
from clawfleet.engine.vlm.checks import describe_server, each_endpoint
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.errors import InputError
from clawfleet.schedulers.gpus import GpuAllocator, GpuDemand, ServerGpu, gpus_for_memory, without_small_gpus

_log = logging.getLogger(__name__)
LOG_FILE = "server.log"
_STABLE_S = 1800.0  # a server that has been ready for this long starts its count of restarts afresh
_PARTS = {  # of a server's description: what to call it, and the entry of `skip_checks` that lets it change
    "version": ("server version", "server_version"),
    "weights": ("weights", "model_name"),
}


class RequestsUnanswered(ServerFailure):
    """A server answers health checks but no requests, as when its engine hangs."""


class ServedModel:
    """The replicas of one model's server, and the runs that use them."""

    def __init__(self, name: str, config: ModelConfig, folder: Path) -> None:
        self.settled = asyncio.Event()  # set once a replica is ready, or none ever will be
        self.runs: list[tuple[RunState, AdmissionController]] = []
        self._name, self._config, self._folder = name, config, folder
        self._replicas: list[asyncio.Task[None]] = []
        self._environment = dict(os.environ)  # as the user set it, before Ray's variables are added
        self._given_up, self._ended = 0, False
        self._ready: set[int] = set()
        self._record: dict[str, Any] = {"gpus": [], "restarts": 0}  # for the launch's entry in `run.json`

    @property
    def state(self) -> str | None:
        """Why its episodes are waiting, if they are."""
        if self._ready or self._ended or self.runs[0][1].limiter.stopped:
            return None
        if not self._replicas:
            return "waiting for its turn"
        return "restarting its server" if self.settled.is_set() else "starting its server"

    def add_replica(self, gpus: list[ServerGpu], monitor: ServerMonitor) -> None:
        self._record["gpus"].append([gpu.name for gpu in gpus if gpu.name])
        self._replicas.append(asyncio.create_task(self._supervise(len(self._replicas), gpus, monitor)))

    async def stop(self) -> None:
        """Returns once every process has ended."""
        self._ended = True
        self.settled.set()
        for replica in self._replicas:
            replica.cancel()
        await asyncio.gather(*self._replicas, return_exceptions=True)

    async def _supervise(self, index: int, gpus: list[ServerGpu], monitor: ServerMonitor) -> None:
        """Keeps one replica running. One that fails at its first start is not tried again, as that would fail too."""
        assert self._config.serve
        config, limiter = each_endpoint(self._config)[index], self.runs[0][1].limiter
        log = self._folder / (f"server-{index + 1}.log" if index else LOG_FILE)
        restarts, was_ready = 0, False
        while True:
            process, began, ready_at = None, time.monotonic(), None
            try:
                process = ServerProcess(config, gpus, log, self._environment)
                _log.info("%s: starting %s; its log is %s", self._name, Path(process.command[0]).name, log)
                await process.wait_until_ready()
                self._check_identity(await describe_server(config), process.command, time.monotonic() - began)
                was_ready, ready_at = True, time.monotonic()
                await self._serve(index, process, monitor)
            except ServerFailure as failure:
                cause = f"the server {failure}"
                if isinstance(failure, RequestsUnanswered):  # with a long `timeout_s`, it would be restarted for ever
                    ready_at = None
            except Fault as fault:
                cause = f"the server stopped answering while starting: {fault}"
            except Exception as error:  # a bug here must not leave the model's episodes waiting for ever
                cause, was_ready = f"the server could not be run: {type(error).__name__}: {error}", False
            finally:
                if process:  # no server may start on a GPU that this one still holds
                    await wait_through_cancel(asyncio.create_task(asyncio.to_thread(process.stop)))
            restarts = 0 if ready_at and time.monotonic() - ready_at > _STABLE_S else restarts
            again = was_ready and restarts < self._config.serve.max_restarts and not limiter.stopped
            if was_ready and not again:
                cause += f", after {restarts} restart{'s' * (restarts != 1)} (serve.max_restarts)"
            lines = "".join(f"\n    {line}" for line in process.last_lines) if process else ""
            ending = f"; the end of {log}:{lines}" if lines else ""
            _log.warning("%s: %s%s%s", self._name, cause, ", and is started again" * again, ending)
            if not again:
                break
            restarts += 1
            self._record["restarts"] += 1
        self._given_up += 1
        if self._given_up == len(self._replicas):
            limiter.stop(_with_log(cause, process, log))
            self.settled.set()

    async def _serve(self, index: int, process: ServerProcess, monitor: ServerMonitor) -> None:
        """Lets requests go to the replica until it fails, and then raises `ServerFailure`."""
        limiter = self.runs[0][1].limiter

        async def watch_requests() -> None:
            while not limiter.is_silent(index):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            raise RequestsUnanswered(f"has answered no request for {self._config.timeout_s:g} s (timeout_s)")

        await monitor.read_first(index)
        works = process.wait_for_exit(), process.wait_for_outage(), watch_requests(), monitor.follow(index)
        tasks = [*map(asyncio.create_task, works)]
        try:
            self._ready.add(index)
            limiter.set_open(index, True)
            self.settled.set()
            await asyncio.gather(*tasks)
        finally:
            self._ready.discard(index)
            limiter.set_open(index, False)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _check_identity(self, server: dict[str, Any], command: list[str], startup_s: float) -> None:
        """Stops each run whose earlier answers came from another server version or other weights."""
        if "command" in self._record:  # a further replica or a restart, which may have found newer files
            if change := self._change(self._record, server):
                raise ServerFailure(f"has changed since it was first started: {change}")
            return
        self._record |= {"command": command, **server, "startup_s": round(startup_s, 1)}
        for state, admission in self.runs:
            if change := self._change(state.earlier("server") or server, server):
                admission.stop_cause = f"its answers so far came from another server: {change}"
            elif state.steps:
                state.record("server", self._record)

    def _change(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
        for part, (title, check) in _PARTS.items():
            if old.get(part) != new[part] and check not in self._config.skip_checks:
                return (
                    f"{title} {old.get(part)!s:.300}, but now {new[part]!s:.300}; serve the former or choose another "
                    f'folder, or to go on regardless, set "skip_checks": ["{check}"]'
                )
        return None


def _with_log(cause: str, process: ServerProcess | None, log: Path) -> str:
    if not process:
        return cause
    return "; ".join([cause, *(f"its last line was {line!r}" for line in process.last_lines[-1:]), f"see {log}"])


class ModelServers:
    def __init__(self, specs: Sequence[RunSpec], states: Sequence[RunState], options: LaunchOptions) -> None:
        """Gives each served model with work left its address and key, in `task.model`. Raises `InputError`."""
        self.models: dict[str, ServedModel] = {}
        self.fleet_gpu_bytes: dict[int, int] = {}  # what the fleet may use of each GPU that it shares with servers
        self._ending: dict[str, asyncio.Task[None]] = {}
        self._released: set[str] = set()
        tasks: dict[str, list[Task]] = defaultdict(list)
        episodes: dict[str, int] = defaultdict(int)
        configs: dict[str, ModelConfig] = {}
        for (task, name, _), state in zip(specs, states, strict=True):
            tasks[name].append(task)
            if task.model and task.model.serve and state.steps:
                configs[name] = task.model  # a model's runs differ only in their requests
                episodes[name] += len(state.steps)
        gpus, counts = plan_gpus(configs, specs[0].task.resources)
        most = 1 if specs[0].task.config.serial else len(gpus)
        demands = {
            name: GpuDemand(counts[name], min(most, episodes[name], config.serve.max_replicas))
            for name, config in configs.items()
            if config.serve
        }
        self._allocator = GpuAllocator(gpus, demands)
        if any(counts.values()):
            self.fleet_gpu_bytes = {gpu.position: gpu.fleet_bytes for gpu in gpus if gpu.renders}
        ports: set[int] = set()
        for name, config in configs.items():
            config = with_address(config, self._allocator.most_replicas(name), ports)
            for task in tasks[name]:
                assert task.model
                task.model = task.model.model_copy(update={"base_url": config.base_url, "api_key": config.api_key})
            # In a sweep, a model's runs are in OUTPUT/MODEL/SETTING/seed-N.
            folder = tasks[name][0].output.parents[1] if options.labels else tasks[name][0].output
            self.models[name] = ServedModel(name, config, folder)

    def add_run(self, name: str, state: RunState, admission: AdmissionController) -> None:
        """Closes the run's endpoints until its server is ready, if its model is served."""
        if name in self.models and state.task.model:
            self.models[name].runs.append((state, admission))
            for index in range(state.task.model.endpoint_count):
                admission.limiter.set_open(index, False)

    def update(self, episodes: Mapping[str, int], monitors: Mapping[str, ServerMonitor]) -> None:
        """Stops the servers of models with no `episodes` left, and starts those that now have GPUs."""
        for name, model in self.models.items():
            if not episodes[name] and name not in self._ending:
                self._ending[name] = asyncio.create_task(model.stop())
        for name, ending in self._ending.items():
            if ending.done() and name not in self._released:
                self._released.add(name)
                self._allocator.release(name)
        while taken := self._allocator.take(
            {name: episodes[name] * (name not in self._ending) for name in self.models}
        ):
            self.models[taken[0]].add_replica(taken[1], monitors[taken[0]])

    async def close(self) -> None:
        running = [model.stop() for name, model in self.models.items() if name not in self._ending]
        await asyncio.gather(*running, *self._ending.values())


def _fleet_gpus(resources: Resources) -> set[int]:
    on_gpu = {int(device.removeprefix("cuda:")) for device in resources.motion_devices if device.startswith("cuda:")}
    return {*resources.gpus, *on_gpu}


def plan_gpus(configs: Mapping[str, ModelConfig], resources: Resources) -> tuple[list[ServerGpu], dict[str, int]]:
    """The GPUs that servers may use, and how many a replica of each model takes. Raises `InputError` if one cannot run.

    A machine with no GPU gets nameless ones, on which models run one at a time.
    """
    visible = without_small_gpus(visible_gpus(_fleet_gpus(resources))) if configs else []
    gpus, counts = [gpu for gpu in visible if not gpu.is_busy], {}
    for name, config in configs.items():
        serve = config.serve
        assert serve
        if missing := serve.missing_input(config.model):
            raise InputError(f"model {name}: {missing}")
        count = counts[name] = gpus_for_memory(gpus, serve.gpu_memory_gb or 0) if serve.gpus is None else serve.gpus
        if visible and count > len(gpus):
            source = f"gpu_memory_gb {serve.gpu_memory_gb:g}" if serve.gpus is None and count > 1 else "gpus"
            busy = f", and {len(visible) - len(gpus)} that other jobs are using" * (len(gpus) < len(visible))
            needed = f"{count} GPU{'s' * (count > 1)}"
            raise InputError(f"model {name}: serve.{source}: needs {needed}, but this machine has {len(gpus)}{busy}")
        if visible and count and resources.cluster_address and resources.cluster_gpus != "none":
            raise InputError(
                f"model {name}: serve: with --address, the cluster's actors may take the server's GPU memory; "
                "start the server yourself and give its base_url, or give --gpus none"
            )
    if not visible:
        return [ServerGpu("")], {name: min(count, 1) for name, count in counts.items()}
    return gpus, counts


def describe_command(task: Task) -> str | None:
    """The command of a task's server and its GPUs, for `--dry-run`, or else why this machine could not start it.

    The latter is no error, since a dry run is often made on a login node.
    """
    if not (task.model and (serve := task.model.serve)):
        return None
    try:
        gpus, counts = plan_gpus({task.model.model: task.model}, task.resources)
    except InputError as error:
        return f"cannot start on this machine: {error}"
    count, share = counts[task.model.model], min((gpu.share for gpu in gpus), default=0)
    words = serve.command_line(task.model.model, port="PORT", gpus=count, gpu_share=share, key_file="KEY_FILE")
    on_gpus = count and gpus[0].name
    return f"{shlex.join(words)} ({f'{count} of {len(gpus)} GPUs for each replica' if on_gpus else 'no GPU'})"


@contextmanager
def running_server(model: ModelConfig, log: Path, resources: Resources | None = None) -> Iterator[ModelConfig]:
    """Runs one replica, with no restart, and yields a config that reaches it. Without `serve` it yields `model`.

    It leaves the room on a GPU that a fleet with these `resources` would need.
    """
    if not model.serve:
        yield model
        return
    gpus, counts = plan_gpus({model.model: model}, resources or Resources())
    model, process = with_address(model, 1, set()), None
    try:
        process = ServerProcess(model, gpus[: counts[model.model]], log, os.environ)
        _log.info("%s: starting %s; its log is %s", model.model, Path(process.command[0]).name, log)
        uvloop.run(process.wait_until_ready())
        yield model
    except ServerFailure as failure:
        if process:
            process.stop()
        raise InputError(_with_log(f"model {model.model}: the server {failure}", process, log)) from None
    finally:
        if process:
            process.stop()
