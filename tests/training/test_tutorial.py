import re

from typer.testing import CliRunner

from clawfleet.cli import main
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.data import ROOT
from tests.driver.support import logs_in, model_file
from tests.test_docs import commands

SHORTER = {
    "generate": "--clips 10",
    "prepare": "--workers 1",
    "skill": "--steps 2",
    "skills": "--chains 1",
    "run": "--serial",
}


def test_the_tutorial_works_as_written_but_shorter(tmp_path, monkeypatch):
    page = (ROOT / "docs/new-skill.md").read_text()
    monkeypatch.chdir(tmp_path)
    for name, content in re.findall(r"Save this as `(.+?)`.*?```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(content)
    with MockServer(MockSettings()) as server:
        own = {"configs/models/simulated.json": str(model_file(tmp_path, server.base_url)), "20": "2"}
        for words in (words for words in commands(page) if words != ["serve-mock"]):
            shorter = SHORTER.get(words[0]) or SHORTER.get(words[1], "")
            done = CliRunner().invoke(
                main.app, [own.get(w, w) for w in words] + shorter.split(), catch_exceptions=False
            )
            assert done.exit_code == 0, done.output
    (log,) = logs_in(tmp_path / "outputs/croucher")
    assert [step.decision.action.skill for step in log.steps][1:3] == ["crouch", "crouch"] and len(log.moves) == 4
    assert "Rise with 0.83" in (tmp_path / "outputs/crouch-report/index.html").read_text()
