"""Starts an outside agent for each episode, or offers the episode to one that connects, and watches it to the end."""

import asyncio
import json
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from clawfleet.actors.janitor import marker_environment
from clawfleet.analysis.billing import CLOSING_FOLDER
from clawfleet.driver.admission import AdmissionController
from clawfleet.driver.outside.episode import OutsideEpisode
from clawfleet.driver.outside.process import AgentProcess
from clawfleet.driver.outside.proxy import ModelProxy
from clawfleet.driver.outside.services import AgentServices, RunAgents
from clawfleet.driver.remote import AgentController
from clawfleet.driver.run_state import LOGS_FOLDER, RunState
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.agent.harnesses import TOKEN_VARIABLE, HarnessContext
from clawfleet.engine.agent.outside import OutsideAgent
from clawfleet.engine.ports import DriverClient, JobFailure, JobResult
from clawfleet.engine.records import Call
from clawfleet.engine.runner import Job
from clawfleet.engine.store import journal
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.world.interface import View

_POLL_S = 0.1
_START_S = 2.0  # the longest that an agent's start-up holds back another's
_AT_WORK_S = 5.0  # an agent's memory counts as measured once it has acted, or has not grown for this long
_CLOSING_S, _EXIT_S = 60.0, 10.0  # that an agent has to finish after its last action: in all, and while it is idle
_ERROR_S = 3.0  # that it has to read an error, or to repeat its last call if it connected by itself
_SIGNAL_S = 0.5  # for the driver to learn of a signal that was sent to the agents as well
_MAX_REPLAYS = 10  # of one episode; then it starts afresh, as it must if its simulator cannot be restarted
_FIRST_FAILURES = 5  # a run is stopped if so many episodes fail before any agent has acted


class OutsideController(AgentController):
    """The controller of one run."""

    resumable = False  # what an agent has seen and thought is in its own process

    def __init__(
        self, agent: OutsideAgent, run_id: int, state: RunState, admission: AdmissionController, services: AgentServices
    ) -> None:
        self._agent, self._run_id, self._state = agent, run_id, state
        self._admission, self._services = admission, services
        self._proxy: ModelProxy | None = None
        self._episodes: dict[int, OutsideEpisode] = {}  # by job
        self._live = RunAgents(admission.live_episodes, state.task.max_steps)
        self._failures = 0
        self._edited: str | None = None  # why no more agents are started
        state.steps |= dict.fromkeys(state.steps, 0)  # so that a budget starts only what it can play from step 0
        if agent.command:
            services.runs.append(self._live)

    async def start(self, driver: DriverClient) -> None:
        self._driver = driver
        if model := self._state.task.model:
            self._proxy = ModelProxy(model, driver, self._run_id, expects_tool_calls=bool(self._agent.harness))
        await self._services.start()

    async def close(self) -> None:
        await self._services.close()
        if self._proxy:
            await self._proxy.close()
        if self._live.peak_bytes:
            self._state.manifest.launches[-1]["agent_memory_bytes"] = self._live.peak_bytes

    def may_start(self) -> bool:
        if self._edited:  # a stop would end the live episodes too, whose agents have the old source
            if not self._admission.live_episodes:
                self._admission.stop_cause = self._edited
            return not self._admission.live_episodes
        return not self._agent.command or self._services.has_room(self._live)

    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        return await self._episodes[job_id].decide(step, view)

    async def run_job(self, job: Job, run_on_fleet: Callable[[Job], Awaitable[JobResult]]) -> JobResult:
        episode = OutsideEpisode(job, self._proxy, partial(self._record, job), bool(self._agent.harness))
        self._episodes[job.job_id] = episode

        async def play() -> JobResult:
            result: JobResult = JobFailure("interrupted")
            try:
                return (result := await self._run_with_replays(job, run_on_fleet, episode))
            finally:
                episode.job_ended(result)

        playing = asyncio.create_task(play())
        try:
            if observation := await episode.first_observation():
                await self._serve(episode, *observation)
                await episode.settle()
            result = await playing
        finally:
            playing.cancel()
            await asyncio.wait([playing])
            del self._episodes[job.job_id]
            if not (episode.started or episode.contacted or job.journal):  # untried, so it needs no fresh start
                journal.journal_path(self._state.task.folder, job.episode).unlink(missing_ok=True)
        self._stop_if_broken(episode)
        return result

    async def _run_with_replays(
        self, job: Job, run_on_fleet: Callable[[Job], Awaitable[JobResult]], episode: OutsideEpisode
    ) -> JobResult:
        """An agent outlives a lost actor, so its episode is replayed from the journal once the actor has restarted."""
        result, path = await run_on_fleet(job), journal.journal_path(self._state.task.folder, job.episode)
        for _ in range(_MAX_REPLAYS):
            if not (isinstance(result, JobFailure) and result.lost) or episode.failure:
                break
            result = await run_on_fleet(replace(job, journal=await asyncio.to_thread(journal.read_bytes, path)))
        return result

    async def _serve(self, episode: OutsideEpisode, message: str, images: list[Image]) -> None:
        """Returns once the agent is done with the episode, and none of its processes or files is left."""
        server, folder = self._services.server, self._services.folder / uuid.uuid4().hex[:12]
        server.episodes[episode.token] = episode
        try:
            variables = await asyncio.to_thread(self._prepare, episode, folder, message, images)
            if self._agent.command:
                await self._run_command(episode, folder, variables)
            else:
                await self._offer(episode, message, variables)
        except OSError as error:
            episode.fail(f"the agent could not be started: {error}")
        finally:
            del server.episodes[episode.token]
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _prepare(self, episode: OutsideEpisode, folder: Path, message: str, images: list[Image]) -> dict[str, str]:
        """Writes the first observation, and returns the variables that tell an agent about its episode."""
        server = self._services.server
        files = {"CLAWFLEET_PROMPT_FILE": ("prompt.txt", message.encode())}
        files["CLAWFLEET_IMAGE_FILE"] = "image.png", images[0].png
        if len(images) > 1:
            files["CLAWFLEET_DEPTH_FILE"] = "depth.png", images[1].png
        for name in "home", "work":
            (folder / name).mkdir(parents=True)
        variables = {"CLAWFLEET_MCP_URL": f"{server.url}/mcp", TOKEN_VARIABLE: episode.token}
        for variable, (name, content) in files.items():
            (folder / name).write_bytes(content)
            variables[variable] = str(folder / name)
        if self._proxy and not self._agent.harness:
            model = self._proxy.model
            wire_format, azure = BACKENDS[model.backend].module, model.backend == "azure_openai"
            variables |= {"CLAWFLEET_MODEL": model.model} | server.vendor_variables(wire_format, azure, episode.token)
        return variables

    def _start_process(self, episode: OutsideEpisode, folder: Path, own: dict[str, str]) -> AgentProcess:
        agent, home = self._agent, folder / "home"
        command, variables = [*agent.command], agent.environment(home) | own | marker_environment(self._services.mark)
        if agent.harness and self._proxy:
            model = self._proxy.model
            images = [Path(own[name]) for name in ("CLAWFLEET_IMAGE_FILE", "CLAWFLEET_DEPTH_FILE") if name in own]
            url, wire_format = self._services.server.url, BACKENDS[model.backend].module
            setup = agent.harness.set_up(
                HarnessContext(home, url, wire_format, model.model, model.max_tokens, agent.context_window, images)
            )
            for path, text in setup.files.items():
                path.parent.mkdir(exist_ok=True)
                path.write_text(text)
            command, variables = command + setup.arguments, variables | agent.harness.offline | setup.variables
        log = partial(self._state.log, episode.key)
        return AgentProcess(command, folder / "work", variables, Path(own["CLAWFLEET_PROMPT_FILE"]), log)

    async def _run_command(self, episode: OutsideEpisode, folder: Path, variables: dict[str, str]) -> None:
        async with AsyncExitStack() as stack:
            async with self._services.starting:
                if path := await asyncio.to_thread(self._agent.edited_source):
                    self._edited = f"{path} has changed during the run; restore it and resume, or choose another folder"
                    return episode.fail(self._edited)
                process, episode.started = self._start_process(episode, folder, variables), True
                self._services.tell_janitor(process.pid)
                stack.callback(self._services.tell_janitor, -process.pid)
                self._live.pids.add(process.pid)
                stack.callback(self._live.pids.remove, process.pid)
                stack.push_async_callback(process.stop)
                deadline = time.monotonic() + _START_S
                while process.status is None and time.monotonic() < deadline and not episode.contacted:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S / 4)
            await self._services.measure()
            await self._watch(episode, process)

    async def _offer(self, episode: OutsideEpisode, message: str, variables: dict[str, str]) -> None:
        """Prints how to connect, and waits for an agent for as long as the run goes on."""
        offer = {"episode": episode.key, "url": variables["CLAWFLEET_MCP_URL"], "token": episode.token}
        line = json.dumps(
            offer | {"prompt": message, "image_file": variables["CLAWFLEET_IMAGE_FILE"], "env": variables}
        )
        self._services.print_line(line)
        while not (episode.contacted or episode.is_over):
            if cause := self._admission.stopped:
                return episode.fail(cause)
            await asyncio.sleep(_POLL_S)
        await self._watch(episode, None)

    async def _watch(self, episode: OutsideEpisode, process: AgentProcess | None) -> None:
        """Waits for the episode to be over, and then briefly for the agent to finish."""
        began, hang_s = time.monotonic(), self._state.task.config.hang_timeout
        while not episode.is_over:
            if process and process.status is not None:
                return await self._agent_exited(episode, process)
            if episode.idle_s(began) > hang_s:
                return episode.fail(f"the agent neither acted nor asked its model for {hang_s:g} s (--hang-timeout)")
            steady_s = time.monotonic() - max(began, self._live.grown_at)
            if process and not self._live.measured and (episode.steps or steady_s > _AT_WORK_S):
                await self._services.measure()
                self._live.measured = True
            await asyncio.sleep(_POLL_S)
        self._live.measured |= bool(self._live.peak_bytes and episode.steps)
        ended, most_s = time.monotonic(), _CLOSING_S if episode.session.ended else _ERROR_S
        while episode.idle_s(ended) < (_EXIT_S if process else _ERROR_S) and time.monotonic() - ended < most_s:
            if episode.left or (process and process.status is not None):
                return
            await asyncio.sleep(_POLL_S / 4)

    async def _agent_exited(self, episode: OutsideEpisode, process: AgentProcess) -> None:
        # A harness fails when the model refuses or is cut off, though those are the model's own answers.
        reply = episode.last_reply
        if process.status and not (self._agent.harness and reply and (reply.refused or reply.truncated)):
            return episode.fail(f"{process.describe_exit()}; its output is in {LOGS_FOLDER}/{episode.key}.log")
        if self._agent.harness and not reply:
            return episode.fail(f"{process.describe_exit()}, with no reply from its model")
        await asyncio.sleep(_SIGNAL_S)
        if self._admission.stopped == "interrupted":
            episode.fail("interrupted")
        await episode.end_turn()

    async def _record(self, job: Job, call: Call, closing: bool) -> None:
        """A journal ends with its last step, so later calls go to a file of their own, which only the bill reads."""
        record = journal.encode(replace(call, settings_digest=job.settings_digest))
        if not closing:
            return await self._driver.store(job.job_id, record, False)
        folder = self._state.task.folder / CLOSING_FOLDER
        with suppress(OSError):  # then `run.json` counts the call among the unscored ones
            folder.mkdir(exist_ok=True)
            await asyncio.to_thread(journal.append, folder / f"{job.episode.key}.jsonl.gz", record)
            self._admission.recorded(job.episode.key)

    def _stop_if_broken(self, episode: OutsideEpisode) -> None:
        self._failures += bool(episode.failure)
        if self._failures == _FIRST_FAILURES and not (self._state.steps_made or self._admission.stopped):
            self._admission.stop_cause = f"{_FIRST_FAILURES} episodes failed before any action: {episode.failure}"
