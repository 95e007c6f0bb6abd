import asyncio
import json
import socket
from contextlib import aclosing, closing
from itertools import combinations
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestServer

from clawfleet.bench import endpoint
from clawfleet.bench.endpoint import FinishedRequest, LoadLevel, find_knee, level_figures, load_levels
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm import transport
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply
from clawfleet.errors import InputError
from clawfleet.mock import server as mock_server
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import invoke
from tests.driver.support import model_file
from tests.engine.release.made_up_agent import made_up_prompts

KEY = "sk-made-up-0123456789"
UNUSED = "http://127.0.0.1:8100/v1"  # no request is sent there


def bench(*args):
    return invoke("bench", "endpoint", *args)


@pytest.fixture
def quick(monkeypatch):
    """Requests that take no world, and no pause after a fault."""

    async def numbered(task):
        for number in range(10**6):
            yield f"question {number}", Image(b"png")

    monkeypatch.setattr(endpoint, "agent_requests", numbered)
    monkeypatch.setattr(endpoint, "MAX_BACKOFF_S", 0)


def rows(rates, failing=()):
    errors = [{"throttled": 11 if 2**power in failing else 10} for power in range(len(rates))]
    return [
        {"concurrency": 2**power, "requests": 100, "errors": errors[power], "requests_per_s": {"median": rate}}
        for power, rate in enumerate(rates)
    ]


@pytest.mark.parametrize(
    ("rates", "failing", "expected"),
    [
        ([1, 2, 4, 4.1, 3.9], (), (4, True)),
        ([1, 2, 3.9, 4.9, 5], (), (8, True)),
        ([1, 2, 4, 4.9, 5], (), (4, True)),
        ([1, 2, 4, 2, 1], (), (4, True)),  # a server that thrashes
        ([1, 1, 1], (), (1, True)),
        ([1, 2, 4, 8], (), (8, False)),
        ([1, 2, 4, 8], (8,), (4, True)),  # a burst that got past a rate limit
        ([1, 2], (1, 2), None),
    ],
)
def test_the_knee_rule(rates, failing, expected):
    found = find_knee(rows(rates, failing))
    assert (found and (found["concurrency"], found["reached"])) == expected


@pytest.mark.parametrize(("highest", "expected"), [(1, [1]), (2, [1, 2]), (8, [1, 2, 4, 8]), (9, [1, 2, 4, 8, 9])])
def test_levels_double_and_end_at_the_highest(highest, expected):
    assert [level.concurrency for level in load_levels(highest, 3)] == expected


def test_token_times_follow_vllms_definitions_and_leave_out_reasoning_that_is_not_streamed():
    usage = {"prompt_tokens": 9, "completion_tokens": 21, "completion_tokens_details": {"reasoning_tokens": 10}}
    hidden = Reply(text="a", usage=usage, latency_s=3)
    shown = Reply(text="a", usage=usage, latency_s=3, reasoning="b")
    single = Reply(text="a", usage={"prompt_tokens": 9, "completion_tokens": 1}, latency_s=3)
    requests = [(hidden, 99), (hidden, 1), (shown, 1), (single, 2.5), (Fault("transient", "cut"), 99)]
    row = level_figures(LoadLevel(1, 1), [FinishedRequest(at, *each) for at, each in enumerate(requests)])
    assert row["ttft_ms"] == pytest.approx({"mean": 1500, "median": 1000, "p99": 2470})
    assert row["tpot_ms"] == pytest.approx({"mean": 150, "median": 150, "p99": 199})
    assert level_figures(LoadLevel(1, 1), [FinishedRequest(at, shown) for at in range(5)])["ttft_ms"] is None


def test_figures_time_only_answers_under_full_load_and_count_every_error():
    usage = {"prompt_tokens": 100, "completion_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 20}}
    odd, lost = Reply(text="", latency_s=99), Fault("transient", "gone")
    timed = [Reply(text="", usage=usage, latency_s=seconds) for seconds in range(1, 8)]
    outcomes = [lost, odd, *timed, Fault("throttled", "slow down"), odd]
    finished = list(map(FinishedRequest, [5, 10, 10.5, 11, 11.5, 12, 13, 14, 15, 18, 99], outcomes))
    row = level_figures(LoadLevel(2, 2), finished)
    assert row["requests"] == LoadLevel(2, 2).requests
    assert row["requests_per_s"] == {"min": 0.5, "median": 1.25, "max": 2}
    assert (row["input_tokens_per_s"]["max"], row["output_tokens_per_s"]["max"]) == (200, 60)
    assert row["latency_s"] == pytest.approx({"p50": 4, "p95": 6.7, "p99": 6.94})
    assert row["errors"] == {"transient": 1, "throttled": 1}
    assert level_figures(LoadLevel(2, 2), [FinishedRequest(e.at, odd) for e in finished])["input_tokens_per_s"] is None


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock stands still while a socket has something to say, and then jumps to the next timer."""

    def __init__(self):
        super().__init__()
        self.now, select = 0.0, self._selector.select

        def jump(timeout):
            events = select(timeout and 0.005)
            self.now += 0 if events else timeout or 0
            return events

        self._selector.select = jump

    def time(self):
        return self.now


@pytest.mark.parametrize("slots", [2, 4])
def test_it_finds_the_slots_of_a_loopback_server(quick, monkeypatch, tmp_path, slots):
    """Server and client share one virtual clock, so that a busy machine changes nothing."""
    loop, provider = VirtualLoop(), mock_server.MockProvider(MockSettings(latency_s=2, latency_sigma=0, slots=slots))
    for module in endpoint, mock_server, transport:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=loop.time, time=loop.time))
    monkeypatch.setattr(endpoint, "uvloop", SimpleNamespace(run=loop.run_until_complete))
    with closing(loop):
        server = TestServer(provider.application(), host="127.0.0.1")
        loop.run_until_complete(server.start_server())
        done = bench("--model-config", model_file(tmp_path, str(server.make_url("/v1"))), "--max-concurrency", 8)
        loop.run_until_complete(server.close())
    assert done.exit_code == 0 and f"--concurrency {slots}." in done.stdout
    assert f"up to {provider.counts['requests']} requests" in done.stderr.splitlines()[0]
    cells = next(line.split() for line in done.stdout.splitlines() if line.startswith("8 "))
    assert (float(cells[2]), float(cells[5]), provider.peak_in_flight) == (2 * 8 / slots, slots / 2, 8)


def test_with_no_model_it_loads_the_simulated_provider_and_says_so(quick, monkeypatch):
    monkeypatch.setattr(endpoint, "SIMULATED_LATENCY_S", 0)
    done = bench("--max-concurrency", 1)
    assert done.exit_code == 0 and "(simulated provider)" in done.stdout and "No knee up to 1" in done.stdout


def test_errors_are_counted_and_not_retried_and_names_stay_text(quick, tmp_path):
    with MockServer(MockSettings()) as server:
        server.script("ok", "server_error", "truncated", "throttle", "drop")
        model = model_file(tmp_path, server.base_url, model=r"$\oops{$")
        done = bench("--model-config", model, "--max-concurrency", 2, "--json", "--plot", tmp_path / "plot.svg")
    result = json.loads(done.stdout)
    assert [row["errors"] for row in result["levels"]] == [{"transient": 2, "throttled": 1}, {}]
    assert result["levels"][0]["truncated"] == 1 and result["simulated"]
    assert result["requests"] == server.counts["requests"] == 28
    assert "oops" in (tmp_path / "plot.svg").read_text() and "3 failed" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("settings", "script", "requests", "kept", "status"),
    [
        ({"api_key": "another"}, [], 1, 0, 1),
        ({}, ["drop"], 1, 0, 1),
        ({"faults": {"drop": 1}}, ["ok"], 6, 0, 1),
        ({"faults": {"throttle": 1}}, [], 13, 1, 1),
        ({"faults": {"throttle": 1}}, ["ok"] * 13, 28, 2, 0),  # a rate limit is a finding
        ({}, ["ok"] * 12 + ["quota"], 13, 0, 1),
    ],
)
def test_it_stops_paying_when_nothing_is_left_to_learn(quick, tmp_path, settings, script, requests, kept, status):
    with MockServer(MockSettings(**settings)) as server:
        server.script(*script)
        done = bench("--model-config", model_file(tmp_path, server.base_url, api_key=KEY), "--json")
    assert (done.exit_code, server.counts["requests"]) == (status, requests)
    assert len(json.loads(done.stdout)["levels"]) == kept
    assert ("error: " in done.stderr) == bool(status) and KEY not in done.output


def test_a_revoked_key_keeps_the_levels_paid_for(quick, tmp_path):
    with MockServer(MockSettings(revoke_after=13)) as server:
        done = bench("--model-config", model_file(tmp_path, server.base_url.replace("//", f"//me:{KEY}@")))
    assert done.exit_code == 1 and server.counts["requests"] <= 15
    assert "\n1 " in done.stdout and "the sweep was stopped" in done.stdout
    assert "401" in done.stderr and KEY not in done.output


def test_a_dead_server_is_one_line(quick, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = bench("--model-config", model_file(tmp_path, f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))
    assert (done.exit_code, done.stdout) == (1, "") and "cannot connect" in done.stderr.splitlines()[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-concurrency 0", "--max-concurrency: "),
        ("--repeats 101", "--repeats: "),
        ("--max-concurrency 1024 --repeats 100", "over the limit of 20,000"),
        ("--prompts mine", "builtin or release"),
        ("--seed -1", "--seed"),
        ("--plot x.doc", "--plot"),
        ("--model-config none.json", "No such file"),
    ],
)
def test_bad_input_is_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        bench(*flags.split())


def drawn(folder, count, prompts=None, seed=0):
    task = HumanClawTask(
        RunConfig(output="", episodes="builtin:1218", model_config=model_file(folder, UNUSED), seed=seed)
    )
    task.prompts = prompts

    async def draw():
        async with aclosing(endpoint.agent_requests(task)) as requests:
            return [await anext(requests) for _ in range(count)]

    return asyncio.run(draw())


def test_requests_are_the_agents_own_seeded_and_distinct(tmp_path):
    requests = drawn(tmp_path, 12)
    plans = [(text, image.png) for text, image in requests if "final_action_name" not in text]
    assert len(set(requests)) == 12 > len(plans) >= 6
    assert len({png for _, png in plans}) == len(plans) and all(png.startswith(b"\x89PNG") for _, png in plans)
    for (one, _), (two, _) in combinations(plans, 2):
        assert one.count("mid_level_progress_analysis") > 10  # a full history
        assert not two.startswith(one[: one.index('"history": [') + 400])
    assert drawn(tmp_path, 1) == requests[:1]
    assert not set(drawn(tmp_path, 1, seed=1)[0]) & {part for request in requests for part in request}
    prompts = made_up_prompts(tmp_path / "release")
    prompts.wording()  # outside the event loop, as a task reads it
    [(text, _)] = drawn(tmp_path, 1, prompts)
    assert text.startswith("Plan ")


def test_several_urls_are_refused_rather_than_one_of_them_measured(tmp_path):
    urls = ["http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"]
    with pytest.raises(InputError, match="one HTTP server"):
        endpoint.measure(load_levels(1, 1), print, model_file(tmp_path, urls))
