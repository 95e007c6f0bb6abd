import json
import shutil
import subprocess

import pytest

from clawfleet.driver import launch
from clawfleet.engine.motion.manifest import BUNDLED
from tests.commands import invoke, run_main
from tests.driver.support import CLI, model_file


def test_the_demo_prints_a_row_for_the_oracle_and_one_labelled_as_simulated(tmp_path, monkeypatch):
    monkeypatch.setattr("clawfleet.cli.run._DEMO_STEPS", 2)
    done = invoke("demo", "--episodes", "builtin:1", "--output", tmp_path)
    assert done.exit_code == 0, done.stderr
    _, _, oracle, planner = (line for line in done.stdout.splitlines() if line.startswith("|"))
    assert [cell.strip() for cell in oracle.split("|")[1:6]] == ["oracle", "1", "100.0", "100.0", "n/a"]
    assert "(simulated)" in planner and "Not comparable with the paper: generated houses" in done.stdout
    assert "0/2 episodes" in done.stderr and f"clawfleet metrics {tmp_path}\n" in done.stdout
    address = done.stdout.partition("\nOpen the report: ")[2]
    assert address == f"{(tmp_path / 'report' / 'index.html').as_uri()}\n"
    assert "planner+verifier" in (tmp_path / "report" / "index.html").read_text()


@pytest.fixture(scope="module")
def bad_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "broken.json").write_text('{"a": ')
    shutil.copytree(BUNDLED.parent, folder / "cut")
    (folder / "cut" / "skills" / "sit.pt").write_text("cut")
    return folder


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model-config {tmp}/none.json", "model config {tmp}/none.json: No such file"),
        ("--model-config {tmp}/broken.json", "model config {tmp}/broken.json: not valid JSON at line 1"),
        ("--model-config {tmp}", "Is a directory"),
        ("--agent oracle --episodes {tmp}/none.json", "episode list {tmp}/none.json: No such file"),
        ("--agent oracle --episodes {tmp}/broken.json", "episode list {tmp}/broken.json: not valid JSON"),
        ("--agent oracle --weights {tmp}/none.json", "weight manifest {tmp}/none.json: No such file"),
        ("--agent oracle --weights {tmp}/cut/manifest.json", "weight file {tmp}/cut/skills/sit.pt: has 3 bytes"),
        ("--agent oracle --output {tmp}/broken.json", "output {tmp}/broken.json: is a file"),
        ("--model-config ~nobody-here/m.json", "~nobody-here/m.json: No such file"),
        ("", "--model-config: missing"),
        ("--agent oracle --model-config x", "asks no model"),
        ("--agent orcale", "--agent: expected one of planner, tools, bare, oracle, random, codex, pi, found 'orcale'"),
        ("--agent oracle --concurrency 0", "--concurrency: expected a whole number from 1"),
        ("--agent oracle --concurrency 4 --serial", "one episode at a time"),
        ("--agent oracle --max-steps 0", "--max-steps: expected"),
        ("--agent oracle --device cuda:99", "CUDA devices"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2_before_anything_starts(bad_files, monkeypatch, capsys, flags, cause):
    arguments = ["run", "--episodes", "builtin:1", "--output", f"{bad_files}/out", *flags.format(tmp=bad_files).split()]
    monkeypatch.setattr(launch, "local_ray", lambda: pytest.fail("Ray was started"))
    status, out, errors = run_main(capsys, *arguments)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert cause.format(tmp=bad_files) in errors and not (bad_files / "out").exists()


def test_serve_mock_serves_a_run_and_a_wrong_key_is_exit_1_with_no_table(tmp_path):
    serve = [*CLI, "serve-mock", "--port", "0", "--latency", "0", "--require-key", "right"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            run = ["run", "--episodes", "builtin:1", "--max-steps", 1, "--serial", "--output", tmp_path / "run"]
            refused = invoke(*run, "--model-config", model_file(tmp_path, url, api_key="wrong"))
            mended = invoke(*run, "--resume", "--json", "--model-config", model_file(tmp_path, url, api_key="right"))
        finally:
            server.terminate()
            server.communicate()
    assert refused.exit_code == 1 and "401" in refused.stderr and "FindSR" not in refused.stdout
    assert mended.exit_code == server.returncode == 0
    printed = json.loads(mended.stdout)
    assert printed["counts"]["episodes"] == 1 and printed["run"]["complete"] and printed["run"]["simulated"]


def test_a_partial_result_says_so_and_a_models_name_stays_text(undisturbed, tmp_path):
    shutil.copytree(undisturbed.output, tmp_path, dirs_exist_ok=True)
    lost = min(tmp_path.glob("journal/*"))
    key = lost.name.removesuffix(".jsonl.gz")
    lost.unlink()
    shutil.rmtree(tmp_path / key)
    manifest = json.loads((tmp_path / "run.json").read_bytes())
    manifest["settings"]["model"]["model"] = "a|<b>\x1b"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    done = invoke("metrics", tmp_path)
    assert done.exit_code == 1 and r"| a\|\<b\>  (simulated, partial) |" in done.stdout
    assert "1 of 2 episodes" in done.stdout and f"Not scored: {key}" in done.stdout


@pytest.mark.parametrize("flags", ["", "--agent oracle --output o", "--model-config m.json"])
def test_with_no_release_and_no_episodes_a_run_says_what_to_type(monkeypatch, capsys, flags):
    monkeypatch.delenv("HUMANCLAW_BENCH_HOME", raising=False)
    monkeypatch.setattr("clawfleet.engine.release.profile.installed_package", lambda: None)
    status, _, errors = run_main(capsys, "run", *flags.split())
    assert status == 2 and errors.startswith("error: --episodes: missing") and "--release DIR" in errors
    assert ("add `--episodes builtin:12`" if flags else "type `clawfleet run --episodes builtin:12 --agent") in errors


NOISY_AGENT = """
import ctypes, os
import clawfleet
os.system("echo from a subprocess")
ctypes.CDLL(None).puts(b"from C")
class Noisy:
    async def act(self, observation):
        return clawfleet.Choice("Stop/Stand")
"""


def test_what_an_agents_libraries_write_stays_out_of_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_AGENT)
    flags = "--episodes", "builtin:1", "--agent", f"{tmp_path}/noisy.py:Noisy", "--output", tmp_path / "run"
    done = subprocess.run([*CLI, "run", *flags, "--dry-run", "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout) and "from a subprocess" in done.stderr and "from C" in done.stderr


def test_a_sweeps_dry_run_gives_once_what_its_runs_share(tmp_path):
    model_file(tmp_path, "http://127.0.0.1:1/v1")
    (tmp_path / "sweep.toml").write_text('episodes = "builtin:1"\nmodels = ["model.json"]\nseeds = [0, 1]')
    shown = invoke("sweep", tmp_path / "sweep.toml", "--output", tmp_path / "out", "--dry-run").stdout
    assert [shown.count(words) for words in ("world: bullet", "output: ")] == [1, 2]
