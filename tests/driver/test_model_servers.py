"""Runs whose model config has `serve`, on a real child process and a task that only asks questions."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

import clawfleet
from clawfleet.driver import doctor, schedule, server_monitor, server_process
from clawfleet.driver.config import LaunchOptions, RunSpec, load_task
from clawfleet.driver.model_servers import ModelServers, describe_command, plan_gpus, running_server
from clawfleet.driver.run_state import open_run_state
from clawfleet.engine.tasks.base import TASKS, RequestProfile, Resources, Task, register_task
from clawfleet.engine.tasks.config import TaskConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.config import load_model_config
from tests import commands
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import alive, model_file, wait_until

TOY_SERVER = Path(__file__).with_name("toy_server.py")


@dataclass(frozen=True, kw_only=True)
class QuizConfig(TaskConfig):
    task = "quiz"

    episodes: int = 2


class QuizTask(Task):
    config_type = QuizConfig
    max_steps = 3

    def all_episodes(self):
        return [Episode.of_scene(f"quiz{number}", "answer") for number in range(self.config.episodes)]

    def settings(self):
        return self.settings_without_motion(agent="model", prompts=None, split="quiz")

    def largest_request(self):
        return ("Question 0 of quiz0.",)

    def request_profile(self):
        return RequestProfile(*super().request_profile()[:2], prefix_chars=len("Question "))

    def episode_input(self, episode):
        return episode.scene_id

    @staticmethod
    async def run_episode(job, context):
        answers = []
        for step in range(QuizTask.max_steps):
            answers.append(int((await context.model.ask("quiz", (f"Question {step} of {job.input}.",))).text))
            await context.journal.end_step()
        return answers

    def publish(self, episode, result):
        metrics = {"episode": {"scene_id": episode.scene_id}, "scores": {"total": sum(result)}}
        return self.write_episode(episode, len(result), metrics, result)


@pytest.fixture(autouse=True)
def quiz(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(server_process, "POLL_S", 0.02)
    monkeypatch.setattr(server_process, "_GPU_QUERY", ("true",))
    register_task(QuizTask)
    yield
    del TASKS["quiz"]


def served(folder, *options, name="toy", listed="{model}", keys=None, **serve):
    command = [sys.executable, "-S", str(TOY_SERVER), "{port}", listed]
    serve = {"command": command, "resource_args": options, "env": {"TOY_KEY": "{key}"}} | serve
    model = {"backend": "openai_compatible", "model": name, "max_tokens": 9, "temperature": 0, "response_format": None}
    (path := folder / f"{name}.json").write_text(json.dumps(model | {"serve": serve} | (keys or {})))
    return path


def run(folder, model, output="run", **flags):
    return clawfleet.run(QuizConfig(output=folder / output, model_config=model, resume=True, **flags))


def events(folder, *kinds):
    lines = path.read_text().splitlines() if (path := folder / "events.jsonl").exists() else []
    return [row for row in map(json.loads, lines) if row["event"] in kinds]


def left_running(folder):
    pids = [pid for row in events(folder, "start") for pid in (row["pid"], row["child"])]
    return alive(process for process in psutil.process_iter() if process.pid in pids)


def launches(output):
    return json.loads((output / "run.json").read_text())["launches"]


def test_a_killed_server_is_restarted_and_changes_no_answer(tmp_path, caplog):
    whole = run(tmp_path, served(tmp_path), "whole")
    killed = run(tmp_path, served(tmp_path, "die_at=5"))
    assert killed.complete and killed.episodes == whole.episodes and killed.bill["calls"] == 6
    assert "ended by signal 9" in caplog.text and "started again" in caplog.text
    assert "settings: api_key=***" in caplog.text  # the last lines of its log

    (launch,) = launches(tmp_path / "run")
    assert launch["server"]["restarts"] == 1 and launch["requests"]["transient"] >= 1
    assert not left_running(tmp_path)
    assert (tmp_path / "run/server.log").read_text().count("settings: api_key=***") == 2
    keys = {row["key"] for row in events(tmp_path, "start")}
    stored = [path.read_text(errors="replace") for path in tmp_path.glob("*/**/*") if path.is_file()]
    shown = [*stored, caplog.text, *(str(row["argv"]) for row in events(tmp_path, "start"))]
    assert len(keys) == 2 and not any(key in text for key in keys for text in shown)


def test_a_server_that_stops_listening_is_restarted(tmp_path, caplog):
    assert run(tmp_path, served(tmp_path, "refuse_at=5", keys={"retry_deadline_s": 4})).complete
    assert "has stopped answering" in caplog.text and not left_running(tmp_path)


def test_a_server_that_answers_only_health_checks_is_restarted(tmp_path, caplog):
    result = run(tmp_path, served(tmp_path, "hang_once", keys={"timeout_s": 1}))
    assert result.complete and result.bill["calls"] == 6 and not left_running(tmp_path)
    assert "the server has answered no request for 1 s" in caplog.text


def test_restarts_are_bounded_and_a_resume_needs_the_same_server(tmp_path):
    weights, version = tmp_path / "toy.gguf", tmp_path / "version"
    weights.write_bytes(b"first")
    version.write_text("1.0")
    stopped = run(tmp_path, served(tmp_path, "die_at=2", args=["toy.gguf"], max_restarts=1), concurrency=1)
    assert "after 1 restart (serve.max_restarts)" in stopped.cause and stopped.bill["calls"] == 2

    with pytest.raises(clawfleet.InputError, match=r"model\.serve\.args was \['toy.gguf'\], now .*--reasoning-parser"):
        run(tmp_path, served(tmp_path, args=["toy.gguf", "--reasoning-parser"]))
    model = served(tmp_path, args=["toy.gguf"])
    weights.write_bytes(b"other")
    assert "another server: weights ['digest" in run(tmp_path, model).cause
    weights.write_bytes(b"first")
    version.write_text("2.0")
    assert "server version 1.0, but now 2.0" in run(tmp_path, model).cause
    assert len(events(tmp_path, "request")) == 4

    model = served(tmp_path, args=["toy.gguf"], keys={"skip_checks": ["server_version"]})
    assert run(tmp_path, model).complete
    assert [each["server"]["version"] for each in launches(tmp_path / "run") if "server" in each] == ["1.0", "2.0"]
    starts = len(events(tmp_path, "start"))
    assert run(tmp_path, model).complete and len(events(tmp_path, "start")) == starts


def test_the_cache_follows_the_weights_and_not_the_port_or_key(tmp_path):
    (tmp_path / "toy.gguf").write_bytes(b"first")
    model, counts = served(tmp_path, args=["toy.gguf"]), []
    for output in "first", "again", "retrained":
        assert run(tmp_path, model, output, cache=tmp_path / "cache").complete
        counts.append(len(events(tmp_path, "request")) - sum(counts))
        (tmp_path / "toy.gguf").write_bytes(b"first" if output == "first" else b"other")
    assert counts == [6, 1, 6]  # one request shows which model answers


@pytest.mark.parametrize(
    ("options", "keys", "cause"),
    [
        (["fail"], {}, "exited with status 1 while starting"),
        ([], {"listed": "other"}, "it lists other, and not toy"),
        ([], {"command": ["sleep", "{port}"], "startup_timeout_s": 0.1}, "was not ready after 0.1 s"),
    ],
)
def test_a_server_that_never_serves_the_model_stops_the_run(tmp_path, monkeypatch, caplog, options, keys, cause):
    monkeypatch.setattr(server_process, "OTHER_MODEL_S", 0.05)
    result = run(tmp_path, served(tmp_path, *options, **keys))
    assert cause in result.cause and "server.log" in result.cause and len(result.unfinished) == 2
    assert ("out of memory" in caplog.text) == bool(options)
    assert not events(tmp_path, "request") and not left_running(tmp_path)


def test_shards_that_other_weights_answered_are_not_merged(tmp_path):
    for output, shard, weights in ("a", "1/2", b"first"), ("b", "2/2", b"other"):
        (tmp_path / "toy.gguf").write_bytes(weights)
        assert run(tmp_path, served(tmp_path, args=["toy.gguf"]), output, shard=shard).complete
    with pytest.raises(clawfleet.InputError, match="was answered by other weights"):
        commands.invoke("merge", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "merged")


def test_a_missing_program_is_refused_before_the_run_is_written(tmp_path):
    model = served(tmp_path, command=["no-such-server", "{port}"])
    with pytest.raises(clawfleet.InputError, match=r"serve\.command: found no program 'no-such-server'"):
        run(tmp_path, model)
    assert not (tmp_path / "run/run.json").exists()
    assert "cannot start" in describe_command(load_task(QuizConfig(output=tmp_path / "run", model_config=model)))


def test_a_sweep_takes_turns_on_the_gpus_while_a_hosted_model_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    # The first model answers only once the hosted one has been asked, which shows that the latter did not wait.
    models = [served(tmp_path, "until=asked", name="large", gpus=2), served(tmp_path, name="small")]

    def answer(number, body):
        (tmp_path / "asked").touch()
        return completion("1")

    with ScriptedServer(answer) as hosted:
        names = [*map(str, models), str(model_file(tmp_path, hosted.base_url))]
        (tmp_path / "sweep.toml").write_text(f'task = "quiz"\nmodels = {json.dumps(names)}')
        result = commands.invoke("sweep", tmp_path / "sweep.toml", "--output", tmp_path / "out", "--compare")
    assert result.exit_code == 0 and "small minus large" in result.stdout
    history = [(row["event"], row["model"], row.get("gpus")) for row in events(tmp_path, "start", "end")]
    assert history[:2] == [("start", "large", "4,7"), ("end", "large", None)]
    assert launches(tmp_path / "out/small/baseline/seed-0")[0]["server"]["gpus"] == [["4"], ["7"]]
    assert {gpus for _, _, gpus in history[2:]} <= {"4", "7", None}
    assert (tmp_path / "out/small/server-2.log").exists() and not left_running(tmp_path)


def test_no_process_or_key_is_left_when_the_driver_is_killed(tmp_path):
    model, temporary = served(tmp_path, "until=never", "stubborn"), tmp_path / "tmp"
    temporary.mkdir()
    code = f"from {__name__} import *; register_task(QuizTask); run(Path({str(tmp_path)!r}), {str(model)!r})"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(temporary)}) as driver:
        try:
            wait_until(lambda: events(tmp_path, "request") or driver.poll() is not None)
            processes = psutil.Process(driver.pid).children(recursive=True)
            assert len(left_running(tmp_path)) == 2 and any(temporary.iterdir())
        finally:
            driver.kill()
    wait_until(lambda: not alive(processes), 60)
    assert not any(temporary.iterdir())


def test_metrics_keep_the_servers_queue_short_and_the_prefix_cache_is_measured(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(server_monitor, "_CALLS_TO_JUDGE", 20)
    monkeypatch.setattr(server_monitor, "READING_INTERVAL_S", 3600)  # so the first reading's limit holds throughout
    assert run(tmp_path, served(tmp_path, "metrics", "seconds=0.02"), episodes=30).complete
    assert max(row["in_flight"] for row in events(tmp_path, "request")) <= 8
    (launch,) = launches(tmp_path / "run")
    assert launch["requests"]["endpoints"][0]["max_in_flight"] == 8
    assert launch["prefix_cache"] == {"hit_rate": 0.01, "prompts_allow": pytest.approx(0.43, abs=0.02), "calls": 90}
    assert "the prefix cache served 1.0% of the input tokens, where the prompts allow about" in caplog.text


def test_doctor_starts_the_server_and_stops_it(tmp_path):
    (tmp_path / "version").write_text("1.0")
    config = QuizConfig(output=tmp_path / "run", model_config=served(tmp_path))

    def findings(config):
        task = load_task(config)
        return list(doctor._run_checks(task, doctor.model_checks(task.model)))

    server, model, largest = findings(config)
    assert "version 1.0" in server.detail and "the model said" in model.detail and largest.status == "ok"
    assert not left_running(tmp_path)
    failed, *others = findings(replace(config, model_config=served(tmp_path, "fail")))
    assert "out of memory" in failed.detail and [each.status for each in others] == ["skipped"] * 2


def test_the_fleet_is_sized_for_the_gpu_memory_that_servers_leave_it(tmp_path, monkeypatch):
    monkeypatch.setattr(server_process, "_GPU_QUERY", ("echo", "0, GPU-a, 81920, 81920\n1, GPU-b, 81920, 81920"))
    monkeypatch.setattr(schedule, "free_gpu_memory", lambda gpus: [80 << 30] * len(gpus))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    task = load_task(QuizConfig(output=tmp_path / "run", model_config=served(tmp_path, args=["{gpu_share}"])))
    task.resources = Resources(gpus=(1,), habitat=True)
    assert describe_command(task).endswith(" toy 0.86 (1 of 2 GPUs for each replica)")
    with open_run_state(task) as state:
        servers = ModelServers([RunSpec(task, "toy", "toy")], [state], LaunchOptions(folder=task.output))
    (gpu,) = schedule.FleetSizer(task, gpu_bytes=servers.fleet_gpu_bytes).machine.gpus
    assert gpu.free_bytes == pytest.approx(0.12 * (80 << 30)) and task.model.endpoint_count == 2


def test_gpus_are_read_from_nvidia_smi_and_a_model_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    listing = "0, GPU-a, 81920, 81000\n1, GPU-b, 81920, 9000\n2, GPU-c, 81920, 81000\n3, GPU-d, 81920, 81000"
    monkeypatch.setattr(server_process, "_GPU_QUERY", ("echo", listing))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c,1,0")

    def plan(resources, **serve):
        return plan_gpus({"toy": load_model_config(served(tmp_path, **serve))}, resources)

    gpus, counts = plan(Resources(gpus=(2,)), gpu_memory_gb=84)
    assert [(gpu.name, gpu.renders) for gpu in gpus] == [("GPU-c", False), ("0", True)] and counts == {"toy": 2}
    with pytest.raises(clawfleet.InputError, match="needs 3 GPUs, but this machine has 2, and 1 that other jobs"):
        plan(Resources(), gpus=3)
    with pytest.raises(clawfleet.InputError, match="with --address"):
        plan(Resources(cluster_address="127.0.0.1:1", cluster_gpus="auto"))


def test_a_display_card_gets_no_server_and_gpus_are_numbered_as_nvidia_smi_does(tmp_path, monkeypatch):
    listing = "0, GPU-a, 4096, 3500\n1, GPU-b, 81920, 81000\n2, GPU-c, 81920, 81000"
    monkeypatch.setattr(server_process, "_GPU_QUERY", ("echo", listing))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    command = ["sh", "-c", "echo $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES", "{port}"]
    model = load_model_config(served(tmp_path, command=command, gpu_memory_gb=84))
    with pytest.raises(clawfleet.InputError, match="'PCI_BUS_ID 1,2'"), running_server(model, tmp_path / "log"):
        pass
