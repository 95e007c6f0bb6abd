"""Whole runs on the serial path: real motion, real Bullet, and a provider on loopback."""

import errno
import gzip
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import clawfleet
from clawfleet.analysis import tables
from clawfleet.analysis.tables import run_notes
from clawfleet.bench.chaos import results_in
from clawfleet.driver.config import load_runs
from clawfleet.driver.launch import launch
from clawfleet.engine.agent import prompts
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.store import journal
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import cut, logs_in, model_file, record_ends, wait_until


@pytest.fixture
def twin(undisturbed, server, tmp_path):
    path = model_file(tmp_path, server.base_url)
    return clawfleet.RunConfig(output=tmp_path / "run", model_config=path, **undisturbed.flags)


def stopped_copy(undisturbed, output):
    """The undisturbed run as a kill would leave it before its first episode is published; returns that journal."""
    shutil.rmtree(output, ignore_errors=True)
    shutil.copytree(undisturbed.output, output)
    path = min(output.glob("journal/*"))
    shutil.rmtree(output / path.name.removesuffix(".jsonl.gz"))
    return path


def assert_resumes_to_the_undisturbed(twin, undisturbed, server):
    assert not (twin.output / "metrics_summary.json").exists()
    assert clawfleet.run(replace(twin, resume=True)).complete
    assert results_in(twin.output) == undisturbed.files
    assert server.counts["replies"] == undisturbed.counts["replies"]  # nothing was paid for twice


def test_a_run_says_what_it_was_and_loads_again(undisturbed):
    manifest = json.loads((undisturbed.output / "run.json").read_bytes())
    assert (manifest["version"], manifest["status"], manifest["comparable"]) == (5, "complete", False)
    assert manifest["simulated"] and undisturbed.result.summary["simulated"]
    assert manifest["motion"]["mean_batch_size"] == 1 and len(manifest["episodes"]) == 2
    assert manifest["health"]["calls"] == undisturbed.counts["replies"]
    assert clawfleet.load_run(undisturbed.output) == undisturbed.result
    assert json.loads(undisturbed.files["metrics_summary.json"]) == undisturbed.result.summary


def test_faults_change_neither_a_score_nor_the_usage(twin, undisturbed, server):
    server.script("server_error", "ok", "html", "ok", "drop", "ok", "cut", "ok", "throttle")
    result = clawfleet.run(twin)
    assert results_in(twin.output) == undisturbed.files
    assert (result.health["faults_retried"], result.health["repeated_attempts"]) == (5, 0)


def test_an_outage_is_waited_out(twin, undisturbed, server, caplog):
    server.__exit__()
    reviver = threading.Thread(target=lambda: (wait_until(lambda: "retrying" in caplog.text), server.__enter__()))
    reviver.start()
    clawfleet.run(twin)
    reviver.join()
    assert results_in(twin.output) == undisturbed.files


def test_a_dead_server_ends_the_run_with_no_score_and_no_step(twin, server, tmp_path):
    model_file(tmp_path, server.base_url, retry_deadline_s=0.3)
    server.__exit__()
    result = clawfleet.run(twin)
    assert len(result.unfinished) == 2 and result.summary is None and "retry_deadline_s" in result.cause
    assert results_in(twin.output) == {} and not any(log.steps for log in logs_in(twin.output))


@pytest.mark.parametrize("answers", [0, 3])
def test_a_revoked_key_stops_the_model_at_once_and_is_written_nowhere(twin, undisturbed, server, tmp_path, answers):
    model_file(tmp_path, server.base_url, api_key="sk-very-secret", extra_body={"api_key": "very-secret-too"})
    server.settings = MockSettings(revoke_after=answers)
    result = clawfleet.run(twin)
    assert "401" in result.cause and server.counts["requests"] == answers + 1
    assert len(result.episodes) + len(result.unfinished) == 2 and result.unfinished
    for path in filter(Path.is_file, twin.output.rglob("*")):
        assert b"very-secret" not in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
    assert clawfleet.load_run(twin.output) == result
    server.settings = MockSettings()
    assert_resumes_to_the_undisturbed(twin, undisturbed, server)


def test_a_model_config_may_be_corrected_until_the_first_answer(twin, undisturbed, server, tmp_path):
    model_file(tmp_path, server.base_url, model="misspelt")
    server.script("unauthorized")
    assert not clawfleet.run(twin).complete
    model_file(tmp_path, server.base_url)
    assert_resumes_to_the_undisturbed(twin, undisturbed, server)
    assert clawfleet.load_run(twin.output).name == "m"


def test_a_request_that_always_fails_costs_only_its_episode_even_alone(twin, server, tmp_path, monkeypatch):
    model_file(tmp_path, server.base_url, retry_deadline_s=0.2)
    server.settings = MockSettings(faults={"server_error": 1})
    open_world = WorldSimulator.open

    def mend_for_the_second(self, job_id, *args):
        server.settings = MockSettings() if job_id else server.settings
        return open_world(self, job_id, *args)

    monkeypatch.setattr(WorldSimulator, "open", mend_for_the_second)
    result = clawfleet.run(twin)
    assert len(result.episodes) == len(result.unfinished) == 1 and "HTTP 500" in result.cause


def test_a_stopped_model_holds_up_no_other_run_of_the_fleet(twin, server, tmp_path):
    server.script("quota")
    baseline = replace(twin, output=tmp_path / "random", agent="random", model_config=None)
    stopped, other = launch(*load_runs([twin, baseline]))
    assert len(stopped.unfinished) == 2 and other.complete and not other.simulated


def test_a_full_disk_is_a_clear_stop_that_can_be_resumed(twin, undisturbed, server, monkeypatch):
    append = journal.append

    def tear_the_first_step(path, data):
        if journal.decode(path.read_bytes() + data if path.exists() else data)[0].steps:
            append(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        append(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(journal, "append", tear_the_first_step)
        assert "No space left" in clawfleet.run(twin).cause
    assert_resumes_to_the_undisturbed(twin, undisturbed, server)


def test_an_episode_that_breaks_its_simulator_takes_no_neighbour_with_it(twin, undisturbed, server, monkeypatch):
    step = WorldSimulator.step
    with monkeypatch.context() as patch:
        patch.setattr(
            WorldSimulator, "step", lambda self, job_id, *args: step(self, job_id, *args) if job_id else 1 / 0
        )
        result = clawfleet.run(twin)
    assert len(result.episodes) == len(result.unfinished) == 1 and "ZeroDivisionError" in result.cause
    assert_resumes_to_the_undisturbed(twin, undisturbed, server)


def test_a_run_killed_after_any_record_resumes_to_the_same_bits_and_asks_only_the_rest(twin, undisturbed, server):
    data = stopped_copy(undisturbed, twin.output).read_bytes()
    whole = journal.decode(data)[0]
    for end in [0, *record_ends(data)]:
        path = stopped_copy(undisturbed, twin.output)
        path.write_bytes(data[: end + 20])
        kept, asked = journal.read(path)[0], server.counts["requests"]
        clawfleet.run(replace(twin, resume=True))
        assert results_in(twin.output) == undisturbed.files
        assert server.counts["requests"] - asked == len(whole.calls) - (len(kept.calls) if kept else 0)


def test_unusable_answers_get_five_counted_attempts_even_across_a_resume(twin, server):
    config = replace(twin, episodes="builtin:1", max_steps=1)
    server.script("prose", "prose", "unauthorized", "prose", "truncated", "refusal")
    assert not clawfleet.run(config).complete
    health = clawfleet.run(replace(config, resume=True)).health
    assert [health[key] for key in ("planner_fallbacks", "calls", "truncations", "refusals")] == [1, 5, 1, 1]
    (log,) = logs_in(twin.output)
    assert [call.attempt for call in log.calls] == [0, 1, 2, 3, 4]
    assert log.steps[0].decision.action.action_name == "Walk<forward><slow>"


@pytest.mark.parametrize("agent", ["oracle", "random"])
def test_a_baseline_resumes_to_the_same_bits(agent, tmp_path):
    config = clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", agent=agent, max_steps=4, serial=True)
    clawfleet.run(config)
    expected, (path,) = results_in(tmp_path), tmp_path.glob("journal/*")
    data = path.read_bytes()
    path.write_bytes(data[: record_ends(data)[2]])
    shutil.rmtree(next(tmp_path.glob("*/rollout_00")))
    assert clawfleet.run(replace(config, resume=True)).health["steps"] == 4
    assert results_in(tmp_path) == expected


@pytest.mark.parametrize("spoiled", ["pose", "prompt"])
def test_a_drifted_pose_is_reported_and_another_prompt_is_refused(twin, undisturbed, server, spoiled):
    path = stopped_copy(undisturbed, twin.output)
    log = journal.read(path)[0]
    calls = [call for call in log.calls if call.step == 0]
    if spoiled == "pose":
        log.moves[0].played.view.body_points[0, 0] += 0.001
    else:
        calls[0] = replace(calls[0], prompt_sha256="0")
    path.write_bytes(b"".join(map(journal.encode, [log.start, *calls, log.steps[0]])))
    result = clawfleet.run(replace(twin, resume=True))
    if spoiled == "pose":
        assert result.complete and result.drift_m == {log.start.episode.key: pytest.approx(0.001, rel=0.01)}
        assert "Replayed up to 0.001 m" in run_notes([clawfleet.load_run(twin.output)])[0]
        assert server.counts["requests"] == len(log.calls) - len(calls)
    else:
        assert "prompt is not the one" in result.cause and server.counts["requests"] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [("metrics.json", None), ("metrics.json", "{}"), ("health.json", '{"counts": null}'), ("trajectory_after.npz", "")],
)
def test_a_damaged_folder_comes_back_from_the_journal_alone(twin, undisturbed, server, name, content):
    shutil.copytree(undisturbed.output, twin.output)
    for path in twin.output.glob(f"*/rollout_00/{name}"):
        path.unlink() if content is None else path.write_text(content)
    assert clawfleet.load_run(twin.output).episodes == undisturbed.result.episodes
    clawfleet.run(replace(twin, resume=True))
    assert results_in(twin.output) == undisturbed.files and server.counts["requests"] == 0


def test_the_seed_moves_the_noise_and_metrics_can_be_left_out(twin, undisturbed):
    result = clawfleet.run(replace(twin, seed=1, max_steps=1, metrics=False))
    assert result.complete and result.summary is None and not list(twin.output.rglob("metrics*.json"))
    ours, theirs = logs_in(twin.output)[0], logs_in(undisturbed.output)[0]
    assert ours.steps[0].decision == theirs.steps[0].decision
    assert (ours.moves[0].chunk != theirs.moves[0].chunk).any()


@pytest.mark.parametrize(
    ("flags", "model", "cause"),
    [
        ({"resume": False}, {}, "add --resume"),
        ({"seed": 1, "max_steps": 4}, {}, "max_steps was 3, now 4; seed was 0, now 1"),
        ({"precision": "bfloat16"}, {}, "precision was 'float32'"),
        ({"episodes": "builtin:3"}, {}, "episodes were 2"),
        ({}, {"max_tokens": 9}, "model.max_tokens was 1200, now 9"),
    ],
)
def test_a_run_is_never_overwritten_or_mixed(twin, undisturbed, server, tmp_path, flags, model, cause):
    shutil.copytree(undisturbed.output, twin.output)
    model_file(tmp_path, server.base_url, **model)
    with pytest.raises(clawfleet.InputError, match=cause):
        clawfleet.run(replace(twin, **{"resume": True, **flags}))
    assert results_in(twin.output) == undisturbed.files
    assert (twin.output / "run.json").read_bytes() == (undisturbed.output / "run.json").read_bytes()


def test_a_run_does_not_resume_under_another_wording(twin, undisturbed, monkeypatch):
    shutil.copytree(undisturbed.output, twin.output)
    monkeypatch.setattr(prompts, "BUILTIN_WORDING", replace(prompts.BUILTIN_WORDING, fallback_goal="Wander."))
    with pytest.raises(clawfleet.InputError, match=r"prompts\.digest was"):
        clawfleet.run(replace(twin, resume=True))


def test_a_second_run_on_one_folder_is_refused(twin):
    with FileLock(twin.output / ".lock"), pytest.raises(clawfleet.InputError, match="another run"):
        clawfleet.run(twin)


def test_a_newer_run_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"version": 99}')
    with pytest.raises(clawfleet.InputError, match="version: 99 is unknown"):
        clawfleet.load_run(tmp_path)


async def test_it_can_be_called_where_a_loop_is_running(twin):
    assert clawfleet.run(replace(twin, episodes="builtin:1", max_steps=1)).complete


def test_episodes_added_to_a_run_are_run_once_and_scored_with_it(twin, undisturbed, server):
    clawfleet.run(replace(twin, offset=1))
    with pytest.raises(clawfleet.InputError, match=r"already holds .*; add --resume"):
        clawfleet.run(replace(twin, extend=True))
    result = clawfleet.run(replace(twin, limit=1, extend=True))
    assert (result.planned, server.counts["requests"]) == (2, undisturbed.counts["requests"])
    assert results_in(twin.output) == results_in(undisturbed.output)


def test_further_rollouts_have_their_own_folders_and_noise(twin, undisturbed):
    result = clawfleet.run(replace(twin, limit=1, n_rollouts=2))
    first, second = logs_in(twin.output)
    (alone,) = (log for log in logs_in(undisturbed.output) if log.start.episode == first.start.episode)
    assert first.generated.tobytes() == alone.generated.tobytes() != second.generated.tobytes()
    assert [path.name for path in sorted(twin.output.glob("*/rollout_*"))] == ["rollout_00", "rollout_01"]
    assert [scores["episode"]["rollout_index"] for scores in result.episodes.values()] == [0, 1]
    assert clawfleet.load_run(twin.output) == result


def test_a_request_that_is_never_answered_shows_in_the_progress_and_is_asked_again(undisturbed, tmp_path):
    shown = []
    with MockServer(MockSettings()) as server:
        server.script("hang")
        model = model_file(tmp_path, server.base_url, timeout_s=2)
        config = clawfleet.RunConfig(output=tmp_path, model_config=model, **undisturbed.flags)
        (result,) = launch(*load_runs([config]), lambda progress: shown.append((server.counts, progress.waiting)))
    assert {"model": 1} in [waiting for counts, waiting in shown if counts["requests"] == 1]
    assert result.health["timeouts"] >= 1 and results_in(tmp_path) == undisturbed.files


def test_a_body_that_falls_out_of_the_world_is_scored_and_flagged(undisturbed, tmp_path, monkeypatch):
    open_world, step, aside = (
        WorldSimulator.open,
        WorldSimulator.step,
        np.eye(75, dtype=np.float32)[0] * 500,
    )  # off the floor
    monkeypatch.setattr(WorldSimulator, "open", lambda *args: open_world(*args[:3], args[3] + aside, args[4]))
    monkeypatch.setattr(WorldSimulator, "step", lambda *args: step(*args[:2], args[2] + aside, args[3]))
    config = clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", agent="random", max_steps=4, serial=True)
    result = clawfleet.run(config)
    assert result.complete and len(result.episodes) == result.health["falls"] == 1
    assert "falls out of the world" in tables.format_results([result])
    assert "falls out of the world" not in tables.format_results([undisturbed.result])


@pytest.mark.parametrize("queried", [True, False])
def test_a_resume_queries_contacts_as_the_run_did(tmp_path, monkeypatch, queried):
    flags = {"episodes": "builtin:1", "agent": "random", "max_steps": 3, "serial": True}
    config = clawfleet.RunConfig(output=tmp_path, metrics=queried, resume=True, **flags)
    clawfleet.run(config)
    expected = results_in(tmp_path)
    cut(tmp_path, 3)
    with pytest.raises(clawfleet.InputError, match=f"metrics was {queried}"):
        clawfleet.run(replace(config, metrics=not queried))
    modes, open_world = [], WorldSimulator.open
    monkeypatch.setattr(WorldSimulator, "open", lambda *args: modes.append(args[4]) or open_world(*args))
    clawfleet.run(config)
    assert modes[-1] == logs_in(tmp_path)[0].start.metrics == queried and results_in(tmp_path) == expected
