"""Ray's version, patches, folder and workers."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import clawfleet
from clawfleet.actors import ray_compat, ray_setup
from clawfleet.actors.ray_setup import local_ray
from clawfleet.errors import InputError
from tests.commands import run_main
from tests.driver.support import alive, wait_until

PACKAGE = Path(clawfleet.__file__).parent
AWKWARD = 'a job\'s "scratch" $folder é/' + "x" * 120


@pytest.fixture
def tmpdir_variable(tmp_path, monkeypatch):
    folder = tmp_path / AWKWARD
    folder.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def never_started(monkeypatch):
    monkeypatch.setattr(ray_setup, "_managed_ray_once", lambda *args: pytest.fail("Ray was started"))


def test_the_package_asks_for_the_versions_that_are_patched():
    assert f'"{ray_compat.REQUIREMENT}"' in (PACKAGE.parent / "pyproject.toml").read_text()


def test_only_one_file_starts_ray_or_uses_its_private_names():
    private = re.compile(r"\bray\._|from ray\S* import _|\bray\.init\(|\bRAY_[a-z]")
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["ray_compat.py"]


@pytest.mark.parametrize("version", ["2.58.2", "2.62.0", "2.100.0", "3.0.0.dev0"])
def test_another_version_is_refused_before_anything_is_written(version, tmp_path, monkeypatch, capsys, never_started):
    real = ray_compat.metadata.version
    monkeypatch.setattr(ray_compat.metadata, "version", lambda name: version if name == "ray" else real(name))
    flags = ["--episodes", "builtin:1", "--agent", "oracle", "--output", tmp_path / "run"]
    status, _, errors = run_main(capsys, "run", *flags)
    assert status == 2 and version in errors and ray_compat.REQUIREMENT in errors and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "replacement", "named"),
    [
        ("node.Node.start_api_server", None, "start_api_server"),
        ("node.Node.start_head_processes", lambda self: self.start_dashboard(), "start_api_server"),
        ("worker.listen_error_messages", None, "listen_error_messages"),
        ("parameter.RayParams", lambda temp_dir: None, "RayParams"),
    ],
)
def test_a_patch_that_no_longer_applies_is_named_and_ray_is_not_started(
    name, replacement, named, monkeypatch, never_started
):
    ray_compat.check_internals()
    if replacement:
        monkeypatch.setattr(f"ray._private.{name}", replacement)
    else:
        monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(InputError, match=named), local_ray():
        pass


def test_ray_works_in_any_tmpdir_asks_no_metadata_address_and_leaves_nothing(tmpdir_variable, monkeypatch):
    import ray
    from ray._private.accelerators import tpu

    asked = []
    monkeypatch.setattr(tpu, "_get_tpu_metadata", lambda key: asked.append(key))
    monkeypatch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1b2c,GPU-3d4e")

    def litter():
        return tempfile.mkdtemp(), os.environ["CUDA_VISIBLE_DEVICES"]

    with local_ray():
        left, gpus = ray.get(ray.remote(num_cpus=0)(litter).remote())
        link = Path(ray.get_runtime_context().get_temp_dir())
        (private,) = tmpdir_variable.iterdir()
        assert private in link.resolve().parents and private in Path(left).resolve().parents
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in (private, link.parent)] == [0o700] * 2
    assert asked == [] and gpus == "GPU-1b2c,GPU-3d4e"
    assert not link.parent.exists() and list(tmpdir_variable.iterdir()) == []


def test_a_killed_node_leaves_no_process_and_no_folder(tmpdir_variable):
    environment = os.environ | {"RAY_AUTH_TOKEN": os.urandom(32).hex(), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = ["bash", "-c", 'ulimit -Sn 256; exec "$0" -m clawfleet node --port 0 --cores 1', sys.executable]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert re.search(r"--address 127.0.0.1:[1-9]", node.stdout.readline())
            family = psutil.Process(node.pid).children(recursive=True)
            (raylet,) = [member for member in alive(family) if member.name() == "raylet"]
            link = Path(raylet.environ()["TMPDIR"])
            assert raylet.rlimit(psutil.RLIMIT_NOFILE)[0] > 256 and tmpdir_variable in link.resolve().parents
            (janitor,) = [member for member in alive(family) if "clawfleet.actors.janitor" in member.cmdline()]
            janitor.send_signal(signal.SIGTERM)  # as Slurm does to every process before it kills them
        finally:
            node.kill()
    wait_until(lambda: not alive(family), seconds=30)
    assert not link.parent.exists() and list(tmpdir_variable.iterdir()) == []


def test_a_filesystem_that_holds_no_sockets_is_not_used_for_them(tmpdir_variable, monkeypatch):
    bind = socket.socket.bind

    def refuse(self, path):
        if tmpdir_variable in Path(path).resolve().parents:
            raise OSError("Operation not supported")
        bind(self, path)

    monkeypatch.setattr(socket.socket, "bind", refuse)
    with ray_setup.private_folder() as (folder, _):
        assert folder.is_dir() and tmpdir_variable not in folder.resolve().parents
    assert not folder.parent.exists() and list(tmpdir_variable.iterdir()) == []


def test_a_folder_that_cannot_be_made_is_named(tmpdir_variable, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cannot make a temporary folder in .*file"):
        ray_setup.private_folder(tmp_path / "file").__enter__()
    monkeypatch.setattr(ray_setup, "_SHORT_PARENTS", (str(tmp_path / "file"),))
    with pytest.raises(InputError, match="set TMPDIR"):
        ray_setup.private_folder().__enter__()
    assert list(tmpdir_variable.iterdir()) == []


def test_the_logs_are_kept_on_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(ray_setup.KEEP_LOGS, "1")
    with ray_setup.private_folder(tmp_path) as (folder, to_remove):
        kept = folder.resolve()
    assert kept.is_dir() and str(kept) in caplog.text and kept.parent not in to_remove and not folder.exists()
