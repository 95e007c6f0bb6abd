"""`bench endpoint`: loads a model server with the agent's own requests, at rising concurrency, to find its knee.

The knee is the concurrency beyond which the server gains little. Nothing is retried, so that every failure shows.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import uvloop

from clawfleet.bench.report import heading, machine_info, plot, plot_spreads, show_spread, spread, table
from clawfleet.driver.model_servers import running_server
from clawfleet.engine.agent.decision import RequestStage
from clawfleet.engine.ports import Chunk, ChunkRequest, MotionSetup
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import FATAL_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, Request, join_texts
from clawfleet.engine.vlm.retry import MAX_BACKOFF_S, retry_wait
from clawfleet.engine.vlm.transport import Transport
from clawfleet.engine.vlm.usage import normalize_usage
from clawfleet.errors import InputError
from clawfleet.mock.replies import answer
from clawfleet.mock.server import simulated_model
from clawfleet.mock.settings import MockSettings

_SIMULATED_SLOTS = 4
SIMULATED_LATENCY_S = 0.2
_MAX_REQUESTS = 20_000  # half of them are in memory at once, at about 0.2 MB each
_GIVE_UP_SHARE = 0.5  # when this share of a level fails, a higher one is not worth paying for
_MIN_ROUND_SIZE = 4  # requests
_DEAD_AFTER = 5  # this many failures in a row, or two for each client if that is more, mean a dead server
_STEPS_PER_EPISODE = 6  # few, so that even a short benchmark sees many houses and goals
_KNEE_SHARE = 0.8  # of the best rate; the level below a knee gives about half, so noise seldom crosses this
_MAX_FAILED_SHARE = 0.1
_KNEE_RULE = (
    f"the lowest concurrency that gives {_KNEE_SHARE:.0%} of the best rate, "
    f"among those where at most {_MAX_FAILED_SHARE:.0%} of the requests failed"
)
_COLUMNS = ("concurrency", "timed", "p50 s", "p95 s", "p99 s", "requests/s", "tokens in/s", "tokens out/s", "errors")
_STATISTICS = ("mean", "median", "p99")  # those that `vllm bench serve` gives
_TOKEN_TIMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}


@dataclass(frozen=True)
class LoadLevel:
    """One concurrency to measure: so many clients, each of which sends its next request when its last one ends.

    The first requests warm the server up, and the last end as the load falls off. Only the rounds between are timed.
    """

    concurrency: int
    rounds: int

    @property
    def round_size(self) -> int:
        return max(self.concurrency, _MIN_ROUND_SIZE)

    @property
    def requests(self) -> int:
        return self.concurrency + self.rounds * self.round_size + self.concurrency - 1


@dataclass(frozen=True)
class FinishedRequest:
    at: float  # seconds, on any clock
    outcome: Reply | Fault
    first_token_s: float | None = None  # since it was sent, if its reply was streamed


def load_levels(highest: int, rounds: int) -> list[LoadLevel]:
    """1, 2, 4 and so on, then `highest`."""
    return [LoadLevel(min(2**power, highest), rounds) for power in range((highest - 1).bit_length() + 1)]


def measure(
    levels: Sequence[LoadLevel],
    say: Callable[[str], None],
    model_config: Path | None = None,
    seed: int = 0,
    **flags: Any,
) -> dict[str, Any]:
    """If the benchmark has to stop, `stopped` in the result says why. The levels already paid for are kept."""
    if (total := sum(level.requests for level in levels)) > _MAX_REQUESTS:
        raise InputError(f"--max-concurrency and --repeats: {total:,} requests are over the limit of {_MAX_REQUESTS:,}")
    with ExitStack() as stack:
        settings = MockSettings(seed=seed, latency_s=SIMULATED_LATENCY_S, latency_sigma=0.2, slots=_SIMULATED_SLOTS)
        is_real = bool(model_config or flags.get("model"))
        path = model_config if is_real else stack.enter_context(simulated_model(settings, stream=True))
        episodes = f"builtin:{len(builtin_episodes())}"
        task = HumanClawTask(RunConfig(output="", episodes=episodes, model_config=path, seed=seed, **flags))
        model, prompts = task.model, "templates" if task.templates else "release" if task.prompts else "builtin"
        assert model
        if model.backend == "filesystem_queue" or model.endpoint_count > 1:
            raise InputError(f"model {model.model}: this measures one HTTP server, not a file queue or several URLs")
        to = f"{model.model}, each with an image and a full prompt" if is_real else "the simulated provider"
        say(f"This makes up to {total:,} requests to {to}. Ctrl-C stops it.")
        if model.serve:
            log = Path(mkdtemp(prefix="clawfleet-bench-")) / "server.log"  # kept, in case the server fails
            say(f"Starting its server, whose log is {log}.")
            model = stack.enter_context(running_server(model, log))
        found = uvloop.run(_load_server(task, model, levels, say))
    return {
        "model": model.model,
        **found,
        "knee": None if found["stopped"] else find_knee(found["levels"]),
        "workload": {"prompts": prompts, "rounds": levels[0].rounds, "seed": seed},
        **machine_info("aiohttp"),
    }


async def _load_server(
    task: HumanClawTask, model: ModelConfig, levels: Sequence[LoadLevel], say: Callable[[str], None]
) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    transport, simulated, stopped = Transport(model), False, None
    load = LoadGenerator(transport)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(transport.close)
        requests = await stack.enter_async_context(aclosing(agent_requests(task)))
        for level in levels:
            # Make them beforehand, so that rendering their images delays no request.
            bodies = [transport.encode(await anext(requests)) for _ in range(level.requests)]
            try:
                finished = await load.send_all(level.concurrency, bodies)
            except Fault as fault:
                stopped = fault.message
                break
            simulated |= any(isinstance(each.outcome, Reply) and each.outcome.simulated for each in finished)
            rows.append(row := level_figures(level, finished))
            rate, failed = row["requests_per_s"]["median"], _failed_share(row)
            say(f"concurrency {level.concurrency}: {rate:.3g} requests a second, {failed:.0%} failed")
            if failed > _GIVE_UP_SHARE:
                stopped = None if len(rows) > 1 else row["error_examples"][next(iter(row["errors"]))]
                break
    return {"simulated": simulated, "requests": load.sent, "stopped": stopped, "levels": rows}


class LoadGenerator:
    """Sends requests without retries. It counts them, and the failures in a row, across all levels."""

    def __init__(self, transport: Transport) -> None:
        self.sent = 0
        self._transport = transport
        self._failures_in_a_row = 0

    async def send_all(self, concurrency: int, bodies: list[bytes]) -> list[FinishedRequest]:
        """Sends the requests, `concurrency` at a time, and returns them in the order in which they ended.

        A fault that shows a bad key or a dead server is raised, and nothing is sent after it.
        """
        finished: list[FinishedRequest] = []
        left = bodies[::-1]

        async def client() -> None:
            while left:
                self.sent += 1
                first = self.sent == 1
                first_token: list[float] = []
                outcome = await self._transport.send(left.pop(), on_first_token=first_token.append)
                finished.append(FinishedRequest(time.monotonic(), outcome, *first_token))
                if isinstance(outcome, Reply) or outcome.kind == "throttled":
                    self._failures_in_a_row = 0
                else:
                    self._failures_in_a_row += 1
                    dead = first or self._failures_in_a_row >= max(_DEAD_AFTER, 2 * concurrency)
                    if dead or outcome.kind in FATAL_KINDS:
                        left.clear()
                        raise outcome
                if isinstance(outcome, Fault) and left:  # back off, or quick errors would use up the requests
                    await asyncio.sleep(min(retry_wait(0, outcome.wait_s), MAX_BACKOFF_S))

        clients = [asyncio.create_task(client()) for _ in range(concurrency)]
        try:
            await asyncio.gather(*clients)
        finally:
            for task in clients:
                task.cancel()
            await asyncio.gather(*clients, return_exceptions=True)
        return finished


class _RecordingModel:
    """A model that answers as the simulated provider does, and keeps the requests."""

    def __init__(self, rng: random.Random) -> None:
        self.asked: list[Request] = []
        self._rng = rng

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        self.asked.append(request)
        return Reply(text=answer(str(join_texts(request)[0]), self._rng))

    async def pause(self, seconds: float) -> None:
        """Returns at once."""


async def agent_requests(task: HumanClawTask) -> AsyncGenerator[Request, None]:
    """The requests that the real agent makes as it walks through the generated houses, without end.

    None is repeated, and two of them share no longer a prefix than two requests of a run would.
    """
    from clawfleet.engine.generator import MotionGenerator  # imports torch, so only once the input is known to be good

    rng, config = random.Random(f"{task.config.seed}/requests"), task.episode_config()
    generator = MotionGenerator(MotionSetup(manifest=task.weights, precision="float32", device="cpu", threads=1))
    simulator = WorldSimulator()
    try:
        while True:
            episode, model = rng.choice(task.episodes), _RecordingModel(rng)
            agent = config.make_agent(episode, model)
            state, initial = generator.begin(episode)
            view = simulator.open(0, episode, initial, False).view
            # Most steps of a run have a full history. Fill it without moving, and do not send these requests.
            for _ in range(config.max_history):
                await agent.decide(view)
            for step in range(_STEPS_PER_EPISODE):
                model.asked.clear()
                action = (await agent.decide(view)).action
                if step:  # the view at the spawn is the same whatever the seed, so a server may have cached it
                    for request in model.asked:
                        yield request
                if action.is_stop:
                    break
                call = ChunkRequest(
                    seed=rng.getrandbits(32), episode_key=episode.key, step=step, action=action, state=state
                )
                (chunk,) = generator.generate([call])
                if not isinstance(chunk, Chunk):
                    raise chunk
                state, view = chunk.state, simulator.step(0, chunk.xb_world_75, True).view
            simulator.close(0)
    finally:
        simulator.shut_down()


def level_figures(level: LoadLevel, finished: Sequence[FinishedRequest]) -> dict[str, Any]:
    """Rates count answers only, and have one value for each round. Errors are counted over all of the requests."""
    size, first = level.round_size, level.concurrency
    starts = range(first, first + level.rounds * size, size)
    rounds = [(_replies(finished[at : at + size]), finished[at + size - 1].at - finished[at - 1].at) for at in starts]
    timed = [reply for replies, _ in rounds for reply in replies]
    counted = bool(timed) and all(normalize_usage(reply.usage) for reply in timed)

    def rate(amount: Callable[[Reply], int]) -> dict[str, float]:
        return spread([sum(map(amount, replies)) / max(seconds, 1e-9) for replies, seconds in rounds])

    faults = [request.outcome for request in finished if isinstance(request.outcome, Fault)]
    latencies = [reply.latency_s for reply in timed]
    return {
        "concurrency": level.concurrency,
        "requests": len(finished),
        "timed_answers": len(timed),
        "latency_s": {f"p{rank}": float(np.percentile(latencies, rank)) for rank in (50, 95, 99)} if timed else None,
        **_token_times(finished[first : first + level.rounds * size]),
        "requests_per_s": rate(lambda reply: 1),
        "input_tokens_per_s": rate(lambda reply: _tokens(reply)[0]) if counted else None,
        "output_tokens_per_s": rate(lambda reply: _tokens(reply)[1]) if counted else None,
        "truncated": sum(reply.truncated for reply in _replies(finished)),
        "errors": dict(Counter(fault.kind for fault in faults).most_common()),
        "error_examples": {fault.kind: fault.message for fault in faults},
    }


def _token_times(timed: Sequence[FinishedRequest]) -> dict[str, dict[str, float] | None]:
    """Time to first token, and time per output token after the first, as `vllm bench serve` defines them."""
    to_first, per_token = [], []
    for request in timed:
        if isinstance(reply := request.outcome, Reply) and request.first_token_s is not None:
            to_first.append(request.first_token_s)
            if usage := normalize_usage(reply.usage):
                # Reasoning that is not streamed has all been generated before the first token arrives.
                tokens = usage.visible_output_tokens + (usage.reasoning_tokens if reply.reasoning else 0)
                per_token += [(reply.latency_s - request.first_token_s) / (tokens - 1)] if tokens > 1 else []
    return {"ttft_ms": _statistics_ms(to_first), "tpot_ms": _statistics_ms(per_token)}


def _statistics_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.mean(seconds), *np.percentile(seconds, (50, 99))
    return {name: 1000 * float(value) for name, value in zip(_STATISTICS, values, strict=True)}


def _failed_share(row: dict[str, Any]) -> float:
    return sum(row["errors"].values()) / row["requests"]


def find_knee(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Applies `_KNEE_RULE`. A knee at the highest concurrency tried is not `reached`: a higher one may give more."""
    rates = {
        row["concurrency"]: row["requests_per_s"]["median"] for row in rows if _failed_share(row) <= _MAX_FAILED_SHARE
    }
    if not rates:
        return None
    found = min(concurrency for concurrency, rate in rates.items() if rate >= _KNEE_SHARE * max(rates.values()))
    return {"concurrency": found, "reached": found < rows[-1]["concurrency"], "rule": _KNEE_RULE}


def _replies(finished: Sequence[FinishedRequest]) -> list[Reply]:
    return [request.outcome for request in finished if isinstance(request.outcome, Reply)]


def _tokens(reply: Reply) -> tuple[int, int]:
    """Input and output tokens. Reasoning counts as output, since the server had to generate it."""
    usage = normalize_usage(reply.usage)
    return (usage.input_tokens, usage.visible_output_tokens + usage.reasoning_tokens) if usage else (0, 0)


def describe(result: dict[str, Any]) -> str:
    rows = result["levels"]
    examples = {kind: message for row in rows for kind, message in row["error_examples"].items()}
    lines = [_title(result), heading(result), "", table([_COLUMNS, *map(_cells, rows)]), ""]
    lines += _token_time_lines(rows)
    lines += [f"{kind}, for example: {message}" for kind, message in examples.items()]
    if truncated := sum(row["truncated"] for row in rows):
        lines.append(f"{truncated} answers were cut off at max_tokens.")
    return "\n".join([*lines, _advice(result)])


def draw(result: dict[str, Any], path: Path) -> None:
    rows = [row for row in result["levels"] if row["latency_s"]]
    levels = [row["concurrency"] for row in rows]
    with plot(path, _title(result), panels=2) as (rates, latencies):
        spreads = [row["requests_per_s"] for row in rows]
        plot_spreads(rates, levels, spreads, "median of the rounds", alpha=0.2, label="slowest to quickest")
        for row in rows:
            if failed := sum(row["errors"].values()):
                style = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center", "color": "C3"}
                rates.annotate(f"{failed} failed", (row["concurrency"], row["requests_per_s"]["median"]), **style)
        for rank in "p50", "p95", "p99":
            latencies.plot(levels, [row["latency_s"][rank] for row in rows], "o-", label=rank)
        for axes, label in (rates, "answers a second"), (latencies, "latency, s"):
            if (knee := result["knee"]) and knee["reached"]:
                axes.axvline(knee["concurrency"], color="grey", linestyle=":", label="knee")
            axes.set_xscale("log", base=2)
            axes.set_xticks(levels, map(str, levels))
            axes.set(xlabel="requests in flight", ylabel=label, ylim=(0, None))
            axes.legend(frameon=False)


def _title(result: dict[str, Any]) -> str:
    name = "".join(char if char.isprintable() else "?" for char in result["model"][:60])
    label = " (simulated provider)" if result["simulated"] else ""
    return f"Model {name}{label}: {result['requests']:,} requests, {result['workload']['prompts']} prompts"


def _cells(row: dict[str, Any]) -> list[str]:
    latencies = [f"{value:.2f}" for value in row["latency_s"].values()] if row["latency_s"] else ["-"] * 3
    tokens = (row[name] for name in ("input_tokens_per_s", "output_tokens_per_s"))
    errors = ", ".join(f"{count} {kind}" for kind, count in row["errors"].items())
    return [
        str(row["concurrency"]),
        str(row["timed_answers"]),
        *latencies,
        show_spread(row["requests_per_s"], ".2f"),
        *(f"{rate['median']:,.0f}" if rate else "-" for rate in tokens),
        f"{errors} of {row['requests']}" if errors else "0",
    ]


def _token_time_lines(rows: Sequence[dict[str, Any]]) -> list[str]:
    if not any(row["ttft_ms"] for row in rows):
        return ["For the time to first token and per output token, add -M stream=true."]
    columns = [(key, name) for key in _TOKEN_TIMES for name in _STATISTICS]
    head = ["concurrency", *(f"{_TOKEN_TIMES[key]} {name}" for key, name in columns)]
    cells = [
        [str(row["concurrency"]), *(f"{row[key][name]:,.1f}" if row[key] else "-" for key, name in columns)]
        for row in rows
    ]
    title = "Time to first token (TTFT), and time per output token after the first (TPOT), in ms:"
    return [title, "", table([head, *cells]), ""]


def _advice(result: dict[str, Any]) -> str:
    if not (knee := result["knee"]):
        return "No knee: " + ("the sweep was stopped." if result["stopped"] else "too many requests failed.")
    at = knee["concurrency"]
    if knee["reached"]:
        return f"Knee: {at}, {knee['rule']}.\nGive `clawfleet run` --concurrency {at}."
    return (
        f"No knee up to {at}: give `clawfleet run` --concurrency {at} or more, or raise --max-concurrency to find it."
    )
