"""`run --from`, on runs of this release and of earlier ones, and on folders that someone has edited."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.driver.sources import record_sources
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import run_main
from tests.driver.support import CLI, model_file
from tests.releases import made_up_release, write_profile

TESTS = Path(__file__).parents[1]
KEY, TEAM, LITERAL = "sk-0123456789abcdefghij", "team-0123456789", "literal-9876543210"
AGENT = """
from pathlib import Path
import clawfleet
Path(__file__).with_name("imported").touch()
class Mine:
    def __init__(self, degrees):
        self.degrees = degrees
    async def act(self, observation):
        return clawfleet.Choice(f"Turn<left><{self.degrees}>")
"""
SAME = "the settings are the same as those of"


@pytest.fixture(scope="module")
def server():
    with MockServer(MockSettings(latency_s=0, api_key=KEY)) as running:
        yield running


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAB_KEY", KEY)
        patch.setenv("LAB_TEAM", TEAM)
        patch.delenv("OPENAI_BASE_URL", raising=False)
        yield


@pytest.fixture(scope="module")
def original(tmp_path_factory, server, environment):
    folder = tmp_path_factory.mktemp("original")
    headers = {"X-Team": "${LAB_TEAM}", "X-Lab": LITERAL}
    model = model_file(folder, server.base_url, api_key=None, api_key_env="LAB_KEY", headers=headers, max_tokens=900)
    flags = {"episodes": "builtin:3", "offset": 2, "n_rollouts": 2, "max_steps": 1, "seed": 5, "verifier": False}
    flags |= {"history": 3, "camera_size": "64x48", "camera_fov": 70.0, "parser": "release", "serial": True}
    return clawfleet.run(clawfleet.RunConfig(output=folder / "run", model_config=model, **flags)).output


@pytest.fixture
def repeat(tmp_path, capsys):
    def run(folder, *flags):
        status, _, said = run_main(capsys, "run", "--from", folder, "--output", tmp_path / "new", "--serial", *flags)
        return status, said

    return run


def edited(original, tmp_path, settings=(), identity=(), flags=(), model=()):
    """A copy of the run's manifest, changed as a stranger might."""
    row = json.loads((original / "run.json").read_bytes())
    row["settings"]["model"].update(identity)
    row["settings"].update(settings)
    sources = row["launches"][-1]["sources"]
    sources.update(flags=dict(flags), model=dict(model), omitted=[])
    (folder := tmp_path / "theirs").mkdir()
    (folder / "run.json").write_text(json.dumps(row))
    return folder


def test_a_repeat_gives_the_same_files_and_no_secret_was_stored(original, repeat, tmp_path, server):
    status, said = repeat(original, "--trust")
    assert status == 0 and SAME in said and "lacks what may be secret in: headers.X-Lab." in said
    assert results_in(tmp_path / "new") == results_in(original) and len(read_manifest(original).episodes) == 2
    assert read_manifest(tmp_path / "new").settings == read_manifest(original).settings
    stored = (original / "run.json").read_text()
    assert "${LAB_TEAM}" in stored and not any(secret in stored + said for secret in (KEY, TEAM, LITERAL))


def test_nothing_is_sent_before_confirmation_and_the_list_says_what_would_be(original, repeat, tmp_path, server):
    requests = server.counts["requests"]
    status, said = repeat(original)
    assert (status, server.counts["requests"], (tmp_path / "new").exists()) == (2, requests, False)
    assert f'["{server.base_url}"] with the value of your environment variable "LAB_KEY"' in said
    assert '{"X-Team": "${LAB_TEAM}"}' in said and said.endswith("add --trust\n")


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--seed 0 --verifier", ["seed was 5, now 0", "verifier was False, now True"]),
        ("-M max_tokens=50", ["model.max_tokens was 900, now 50"]),
        ("--n-rollouts 1", ["episodes were 2, now 1, of which 1 are the same"]),
    ],
)
def test_a_given_flag_wins_even_with_its_default_value_and_is_named(original, repeat, flags, changes):
    status, said = repeat(original, "--trust", "--dry-run", *flags.split())
    assert status == 0 and [line.strip() for line in said.partition("differ from")[2].splitlines()[1:]] == changes


@pytest.mark.parametrize("agent", ["oracle", "tools"])
def test_another_agent_leaves_the_planners_settings_behind(original, repeat, agent):
    status, said = repeat(original, "--trust", "--dry-run", "--agent", agent)
    assert status == 0 and f"agent was 'planner', now '{agent}'" in said
    assert ("send requests" in said) == (agent == "tools")


def test_your_own_model_needs_no_confirmation(original, repeat, tmp_path, server):
    assert repeat(original, "--dry-run", "--model-config", model_file(tmp_path, server.base_url))[0] == 0


def test_stored_code_is_imported_only_after_a_yes_on_the_terminal(original, tmp_path):
    (code := tmp_path / "mine.py").write_text(AGENT)
    settings = {"agent": "mine:Mine", "agent_args": {"degrees": 30}, "model": None, "parser": None}
    folder = edited(original, tmp_path, settings, flags={"agent": f"{code}:Mine"})
    for answer, status in ("", 2), ("y", 0):
        ours, theirs = pty.openpty()
        os.write(ours, f"{answer}\n".encode())
        command = [*CLI, "run", "--from", folder, "--output", tmp_path / "new", "--dry-run"]
        done = subprocess.run(command, stdin=theirs, stderr=theirs, stdout=subprocess.DEVNULL)
        shown = os.read(ours, 65536).decode()
        os.close(ours), os.close(theirs)
        assert (done.returncode, (tmp_path / "imported").exists()) == (status, status == 0), shown
        assert json.dumps([str(code)]) in shown and '{"degrees": 30}' in shown


def test_an_agent_in_the_working_folder_is_found_again_from_another(repeat, tmp_path, monkeypatch):
    (tmp_path / "turner.py").write_text(AGENT)
    monkeypatch.chdir(tmp_path)
    flags = {"episodes": "builtin:1", "max_steps": 1, "serial": True, "agent_args": {"degrees": 20}}
    clawfleet.run(clawfleet.RunConfig(output="first", agent="turner:Mine", **flags))
    monkeypatch.chdir(tmp_path / "first")
    status, said = repeat(".", "--trust", "--dry-run")
    assert status == 0 and SAME in said
    assert "agent_args.degrees was 20, now 5" in repeat(".", "--trust", "--dry-run", "--agent-arg", "degrees=5")[1]


def test_an_outside_agents_command_and_variables_are_recorded_shown_and_repeated(repeat, tmp_path):
    (script := tmp_path / "agent.py").write_text("")
    flags = {"output": tmp_path, "episodes": "builtin:1", "agent_args": ["env=LAB_TEAM"]}
    for number, secret in enumerate(["", "--token hunter2", "'sh -c \"API_KEY=abc go\"'", KEY, "http://a:b@c"]):
        task = HumanClawTask(clawfleet.RunConfig(agent_command=f"{sys.executable} {script} {secret}", **flags))
        manifest = task.manifest(task.episodes)
        manifest.launches = [{"sources": record_sources(task).model_dump()}]
        (folder := tmp_path / str(number)).mkdir()
        manifest.write(folder)
        status, said = repeat(folder, "--dry-run")
        assert status == 2 and ("give --agent-command" if secret else json.dumps([sys.executable, str(script)])) in said
    status, said = repeat(tmp_path / "0", "--dry-run", "--trust")
    assert status == 0 and SAME in said and 'environment variables in {"env": ["LAB_TEAM"]}' in said


def test_a_habitat_run_finds_its_profile_by_name_and_its_release_only_if_confirmed(repeat, tmp_path, monkeypatch):
    monkeypatch.setattr(HumanClawTask, "check_habitat_installed", lambda task: None)
    root = made_up_release(tmp_path / "release")
    profile = write_profile(root, {"physics.friction": 0.9}, "rough")
    flags = {"episodes": "fullval", "release": root, "profile": "rough", "agent": "random", "gpus": "none"}
    task = HumanClawTask(clawfleet.RunConfig(output=tmp_path, **flags))
    manifest = task.manifest(task.episodes)
    manifest.write(tmp_path)  # as an earlier release would, with no sources
    assert SAME in repeat(tmp_path, "--dry-run", "--release", root)[1]
    assert "world was 'habitat', now 'bullet'" in repeat(tmp_path, "--dry-run", "--episodes", "builtin:1")[1]
    profile.rename(tmp_path / "moved.json")
    assert "give --profile" in repeat(tmp_path, "--dry-run", "--release", root)[1]
    manifest.launches = [{"sources": record_sources(task).model_dump()}]
    manifest.write(tmp_path)
    status, said = repeat(tmp_path, "--dry-run")
    assert status == 2 and f'Python code from "{root}"' in said and said.endswith("add --trust\n")


TOUCH = [sys.executable, "-c", "open('ran', 'w')", "{port}"]


@pytest.mark.parametrize("place", ["identity", "model"])
@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ({"serve": {"command": TOUCH, "env": {"LD_PRELOAD": "x.so"}}}, [json.dumps(TOUCH), '{"LD_PRELOAD": "x.so"}']),
        ({"api_key_command": TOUCH}, [f"running the command {json.dumps(TOUCH)}"]),
        ({"api_key_env": "LAB_TEAM"}, ['variable "LAB_TEAM"']),
        ({"headers": {"X-Model": "${LAB_KEY}"}}, ["${LAB_KEY}"]),
        ({"model_env": "LAB_TEAM"}, ['"model_env" in the model config to "LAB_TEAM"']),
        ({"base_url": "http://127.0.0.1:9/v1"}, ['["http://127.0.0.1:9/v1"] with no key']),
        ({"model": "m\x1b[2J"}, [r'"m\u001b[2J"']),
        ({"price": {"input": 0, "output": 0}}, ["any budget"]),
        ({"extra_body": {"a": "\x1b[2J\u202e\n"}}, [r'"\u001b[2J\u202e\n"']),
    ],
)
def test_a_strangers_model_keys_are_shown_and_refused(original, repeat, tmp_path, monkeypatch, place, keys, shown):
    monkeypatch.chdir(tmp_path)
    status, said = repeat(edited(original, tmp_path, **{place: keys}), "--dry-run")
    assert status == 2 and said.endswith("add --trust\n") and all(each in said for each in shown), said
    assert not (tmp_path / "ran").exists() and KEY not in said and "\x1b" not in said


@pytest.mark.parametrize("name", ["prompts", "weights", "release", "profile", "scene_dataset_config"])
def test_a_strangers_paths_are_shown_and_refused(original, repeat, tmp_path, name):
    status, said = repeat(edited(original, tmp_path, flags={name: str(tmp_path)}), "--dry-run")
    assert status == 2 and said.endswith("add --trust\n") and f'"{tmp_path}"' in said


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"flags": {"address": "127.0.0.1:9"}}, '"address" is not a flag'),
        ({"flags": {"weights": 3}}, "flags.weights: "),
        ({"model": {"new_key": 1}}, "unknown key 'new_key'"),
        ({"model": {"extra_body": {"a": " " * 9000}}}, "too much to show"),
        ({"settings": {"agent": "/nowhere/x.py:X"}}, "give --agent"),
    ],
)
def test_what_cannot_be_shown_or_understood_is_refused_even_with_trust(original, repeat, tmp_path, change, cause):
    status, said = repeat(edited(original, tmp_path, **change), "--trust", "--dry-run")
    assert status == 2 and cause in said


def test_a_vendors_model_at_its_own_address_needs_no_confirmation(original, repeat, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    status, said = repeat(edited(original, tmp_path), "--dry-run")
    assert status == 0 and SAME in said and "would" not in said


@pytest.mark.parametrize("stored", ["stored/v1", "stored/v2", "stored_tools/v5"])
def test_a_run_of_an_earlier_release_asks_for_its_servers_address(repeat, server, stored):
    status, said = repeat(TESTS / stored, "--dry-run")
    assert status == 2 and "give -M base_url=URL" in said
    status, said = repeat(TESTS / stored, "--dry-run", "-M", f"base_url={server.base_url}")
    assert status == 0 and SAME in said


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ("stored/v4", "weights.name was 'further', now 'clawfleet_bundled'; give --weights"),
        ("stored_skills/v4", "give --agent"),
        ("stored_react/v3/run", "holds a ReactHuman run"),
        ("stored", "is a folder of runs; name one"),
    ],
)
def test_a_folder_that_says_too_little_names_the_flag_to_give(repeat, server, stored, cause):
    status, said = repeat(TESTS / stored, "--dry-run", "-M", f"base_url={server.base_url}")
    assert status == 2 and cause in said


@pytest.mark.parametrize(
    ("keys", "omitted"),
    [
        ({"base_url": "http://me:pass-0123456789@127.0.0.1:9/v1?key=pass-0123456789"}, ["base_url"]),
        ({"base_url": f"http://127.0.0.1:9/{KEY}/v1"}, ["base_url"]),
        ({"base_url": "http://127.0.0.1:9/v1?subscription=0123456789abcdef0123"}, ["base_url"]),
        ({"api_key": "pass-0123456789"}, ["api_key"]),
        ({"api_key_command": ["echo", "pass-0123456789"]}, ["api_key_command"]),
        ({"api_key_env": KEY, "headers": {"X-A": "pass-0123456789${LAB_TEAM}"}}, ["headers.X-A"]),
        ({"base_url": None, "serve": {"command": TOUCH, "env": {"HF_TOKEN": KEY}}}, ["serve.env.HF_TOKEN"]),
        (
            {"base_url": None, "serve": {"command": TOUCH, "env": {"PROXY": "http://a:pass-0123456789@127.0.0.1:9"}}},
            ["serve.env.PROXY"],
        ),
    ],
)
def test_no_credential_is_recorded(tmp_path, keys, omitted):
    model = model_file(tmp_path, "http://127.0.0.1:9/v1")
    model.write_text(json.dumps(json.loads(model.read_text()) | {"api_key": None} | keys))
    task = HumanClawTask(clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", model_config=model))
    sources = record_sources(task)
    assert sources.omitted == omitted and "0123456789" not in sources.model_dump_json()
    assert "0123456789" not in task.settings().model_dump_json()


def test_the_variable_that_gives_a_served_model_its_random_key_is_recorded(tmp_path):
    serve = {"command": TOUCH, "env": {"MY_API_KEY": "{key}"}}
    model = {"backend": "openai_compatible", "model": "m", "max_tokens": 9, "temperature": 0, "response_format": None}
    config = clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", model_config=model | {"serve": serve})
    sources = record_sources(HumanClawTask(config))
    assert (sources.model["serve"]["env"], sources.omitted) == (serve["env"], [])


@pytest.mark.parametrize(("base_url", "sent"), [(None, "your google credentials"), ("http://127.0.0.1:9", "no key")])
def test_the_list_says_when_a_cloud_login_would_be_sent_by_default(original, repeat, tmp_path, base_url, sent):
    model = {"backend": "gemini_vertex", "project": "theirs", "base_url": base_url}
    status, said = repeat(edited(original, tmp_path, model=model), "--dry-run")
    assert status == 2 and f"] with {sent}\n" in said
