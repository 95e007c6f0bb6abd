"""How an outside agent's command, preset and options are read."""

import sys

import pytest

from clawfleet import RunConfig
from clawfleet.driver.config import load_task
from clawfleet.engine.agent.outside import find_outside_agent, resolve_command
from clawfleet.errors import InputError
from tests.driver.support import model_file

KEY = "sk-proj-Zq81hT0vLm3xW9aa27bYcD4e"


def test_words_that_name_files_become_absolute_and_no_others(tmp_path):
    for name in "my agent.py", "python", "weights/a.pt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    rest = ["weights", "$HOME;", "", "~nobody-at-all/x", "x" * 5000]
    words = resolve_command(f"python 'my agent.py' --from=./weights weights '$HOME;' '' {' '.join(rest[3:])}", tmp_path)
    assert words == ["python", f"{tmp_path}/my agent.py", f"--from={tmp_path}/weights", *rest]


def test_a_command_is_identified_by_its_words_and_source_but_not_by_its_folder(tmp_path):
    def digest(folder, source, *words):
        (path := tmp_path / folder / "agent.py").parent.mkdir(exist_ok=True)
        path.write_bytes(source)
        return find_outside_agent("command", [sys.executable, str(path), *words], {}, None).digest

    first = digest("a", b"pass\n")
    assert first == digest("b", b"pass\r\n") and first not in (digest("a", b"1\n"), digest("a", b"pass\n", "--fast"))
    assert digest("a", b"", "/runs/one/model.pt") != digest("a", b"", "/runs/two/model.pt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"agent_command": " "}, "expected a program"),
        ({"agent_command": "sh 'x"}, "cannot be split"),
        ({"agent_command": "no-such-agent"}, "not a program on the PATH"),
        ({"agent_command": f"sh --key {KEY}"}, "holds the model's key"),
        ({"agent_command": "sh", "agent": "tools"}, "cannot go with --agent"),
        ({"agent_command": "sh", "agent_args": ["env=THE_KEY"]}, "holds the model's key"),
        ({"agent_command": "sh", "agent_args": [f"env=NAME={KEY}"]}, r"\$NAME is not set"),
        ({"agent_command": "sh", "agent_args": ["envs=A"]}, "did you mean 'env'"),
        ({"agent": "codex"}, "needs a model with the backend openai_responses"),
        ({"agent": "pi", "model_config": None}, "--model-config: missing"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_run(tmp_path, monkeypatch, flags, message):
    monkeypatch.setenv("THE_KEY", KEY)
    model = model_file(tmp_path, "http://127.0.0.1:1/v1", api_key=KEY)
    with pytest.raises(InputError, match=message) as error:
        load_task(RunConfig(**{"output": tmp_path / "run", "episodes": "builtin:1", "model_config": model} | flags))
    assert KEY not in str(error.value)


def test_a_preset_must_be_installed_and_its_version_is_part_of_the_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    model = model_file(tmp_path, "http://127.0.0.1:1/v1")
    config = RunConfig(output=tmp_path / "run", episodes="builtin:1", agent="pi", model_config=model, serial=True)
    with pytest.raises(InputError, match="npm install -g @earendil-works/pi-coding-agent"):
        load_task(config)
    (tmp_path / "pi").write_text("#!/bin/sh\necho 1.2.3\n")
    (tmp_path / "pi").chmod(0o755)
    settings = load_task(config).settings()
    assert (settings.agent_digest, settings.images, settings.protocol) == ("version 1.2.3", 50, "native-actions-v2")
