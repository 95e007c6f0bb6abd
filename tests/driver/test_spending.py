"""Budgets and paid answers in whole runs, whatever ends a launch."""

import errno
import json
import signal
import threading
import time
from contextlib import closing

import pytest

from clawfleet.bench.harness import RunProcess
from clawfleet.driver import admission
from clawfleet.engine.store import journal
from clawfleet.engine.vlm import retry
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import logs_in, model_file, wait_until


def costing(given, output=0, **usage):
    return completion(usage={"prompt_tokens": given, "completion_tokens": output, **usage})


def test_a_budget_that_covers_seven_of_twelve_live_episodes_finishes_seven(tmp_path):
    flags = {"episodes": "builtin:12", "max_steps": 5, "serial": False, "concurrency": 12}
    with ScriptedServer(lambda *_: costing(9000, 1000)) as server:
        result = server.run(tmp_path, budget="362000tokens", **flags)
    assert len(result.episodes) == 7 and len(server.bodies) * 10_000 <= 362_000 and "is reached" in result.cause


def test_the_budget_holds_after_a_kill_with_a_call_in_flight(tmp_path):
    killed, model = threading.Event(), {"max_tokens": 98_000}

    def answer(number, _):
        killed.wait(300 * (number == 2))
        return costing(2000, 98_000)

    with ScriptedServer(answer) as server:
        flags = ["--episodes", "builtin:2", "--max-steps", 4, "--serial", "--budget", "450000tokens"]
        flags += ["--model-config", model_file(tmp_path, server.base_url, **model), "--output", tmp_path / "run"]
        with closing(RunProcess(flags, tmp_path / "log")):
            wait_until(lambda: len(server.bodies) == 2)
        killed.set()
        result = server.run(tmp_path, model=model, max_steps=4, budget="450000tokens")
    assert len(server.bodies) == 4 and "is reached" in result.cause


@pytest.mark.parametrize(("how", "flags"), [(signal.SIGHUP, ["--serial"]), (signal.SIGTERM, [])])
def test_a_signal_to_every_process_keeps_the_answer_in_flight(tmp_path, how, flags):
    log = tmp_path / "log"

    def answer(number, _):
        if number == 2:
            wait_until(lambda: "calls in flight" in log.read_text(), 60)
            time.sleep(1)  # in which an actor that heeded the signal would have died
        return completion()

    with ScriptedServer(answer) as server:
        flags = [*flags, "--episodes", "builtin:1", "--max-steps", 3, "--output", tmp_path / "run"]
        with closing(RunProcess([*flags, "--model-config", model_file(tmp_path, server.base_url)], log)) as command:
            wait_until(lambda: len(server.bodies) == 2)
            command.stop(how)
            assert command.process.wait(120) == 130 and not command.left_behind()
        assert len(logs_in(tmp_path / "run")[0].calls) == len(server.bodies) == 2
        assert server.run(tmp_path, episodes="builtin:1", max_steps=3).complete and len(server.bodies) == 3


def test_an_answer_that_a_full_disk_loses_is_counted_and_nothing_more_is_sent(tmp_path, monkeypatch):
    def fill_the_disk(number, _):
        def fail(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if number == 2:
            for owner, name in (journal, "append"), (admission, "write_spending"), (type(tmp_path), "replace"):
                monkeypatch.setattr(owner, name, fail)
        return costing(2000, 8000)

    flags = {"budget": "45000tokens", "model": {"max_tokens": 8000}, "max_steps": 5}
    with ScriptedServer(fill_the_disk) as server:
        assert "No space left" in server.run(tmp_path, **flags).cause and len(server.bodies) == 2
        monkeypatch.undo()
        result = server.run(tmp_path, **flags)
    launch = json.loads((result.output / "run.json").read_bytes())["launches"][-1]
    assert len(server.bodies) <= 4 and launch["unanswered"]["tokens"] >= 10_000


def test_a_stated_cost_of_nothing_does_not_override_the_configs_price(tmp_path):
    model = {"price": {"input": 10, "output": 10}}
    with ScriptedServer(lambda *_: costing(9000, 1000, cost=0)) as server:
        result = server.run(tmp_path, model=model, max_steps=5, budget="0.45usd")
    assert len(server.bodies) == 3 and result.bill["dollars"] == pytest.approx(0.3)


@pytest.mark.parametrize("status", [504, 524])
def test_requests_that_a_gateway_gives_up_on_count_toward_the_budget(tmp_path, monkeypatch, status):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)
    with ScriptedServer(lambda *_: (status, {})) as server:
        assert "is reached" in server.run(tmp_path, budget="40000tokens").cause and len(server.bodies) == 2


def test_deleting_an_episodes_files_does_not_refund_it(tmp_path):
    with ScriptedServer(lambda *_: costing(9000, 1000)) as server:
        flags = {"episodes": "builtin:1", "max_steps": 5, "budget": "45000tokens"}
        (path,) = server.run(tmp_path, **flags).output.glob("journal/*")
        path.unlink()
        assert "is reached" in server.run(tmp_path, **flags).cause and len(server.bodies) == 3
