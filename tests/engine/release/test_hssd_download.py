"""The download, against a loopback hub. The library reads its settings on import, so each case is a process."""

import os
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.engine.release.made_up_hssd import BAKED, OFFICIAL, MadeUp, pin

TOKEN = "hf_madeUpForThisTest"
FILE = "/datasets/made/up/resolve/main/hssd/supplement.tar.gz"
# The library waits 23 s in all between its attempts to connect.
NO_BACKOFF = "import time; time.sleep = lambda _: None; from clawfleet.cli.main import main; main()"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, authorization = self.server, self.headers.get("Authorization")
        if self.path == FILE:
            hub.authorizations.append(authorization)
        self.send_response(hub.status if self.path == FILE else 404)
        headers = {"X-Repo-Commit": "1" * 40, "ETag": pin(hub.data)["sha256"], "Content-Length": len(hub.data)}
        if hub.status != 200:  # a careless server, which repeats the token
            headers |= {"X-Error-Code": hub.code, "X-Error-Message": authorization, "X-HF-Warning": authorization}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.data)


@pytest.fixture
def made(tmp_path):
    return MadeUp(tmp_path)


@pytest.fixture
def hub(made):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.code, server.data, server.authorizations = 200, "", made.archive.read_bytes(), []
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def prepare(made, port, **settings):
    env = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")}
    env |= {"HOME": str(made.home), "HF_HOME": str(made.home / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
    command = [sys.executable, "-c", NO_BACKOFF, "prepare-hssd", "--release", made.release, "--hssd-root", made.hssd]
    done = subprocess.run(command, env=env | {"HF_TOKEN": TOKEN} | settings, capture_output=True, text=True)
    assert TOKEN not in done.stdout + done.stderr
    return done


def failure(made, port, **settings):
    done = prepare(made, port, **settings)
    assert done.returncode == 2 and not made.output.exists() and not made.cache.exists(), done.stderr
    (line,) = done.stderr.partition("downloading the supplement\n")[2].splitlines()
    assert line.startswith("error: cannot download hssd/supplement.tar.gz from made/up: ") and "--supplement" in line
    return line


def test_the_supplement_is_downloaded_with_the_users_token(made, hub):
    done = prepare(made, hub.server_port)
    assert done.returncode == 0, done.stderr
    assert made.meshes() == OFFICIAL | BAKED and set(hub.authorizations) == {f"Bearer {TOKEN}"}


def test_a_download_with_the_wrong_hash_is_not_unpacked(made, hub):
    hub.data = hub.data[::-1]
    done = prepare(made, hub.server_port)
    assert done.returncode == 2 and "has SHA-256" in done.stderr and not made.cache.exists()


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, "GatedRepo", "request access on its Hugging Face page, then run `hf auth login`"),
        (403, "GatedRepo", "wait for approval"),
        (401, "", "the token is missing, wrong or expired"),
        (403, "", "use one with read access"),
        (404, "EntryNotFound", "no such file"),
    ],
)
def test_an_http_error_is_one_line_of_advice(made, hub, status, code, advice):
    hub.status, hub.code = status, code
    assert advice in failure(made, hub.server_port)


def test_offline_mode_asks_nothing(made, hub):
    assert "unset HF_HUB_OFFLINE" in failure(made, hub.server_port, HF_HUB_OFFLINE="1")
    assert not hub.authorizations


def test_a_cache_that_cannot_be_written_is_named(made, hub):
    assert "Not a directory; set HF_HOME" in failure(made, hub.server_port, HF_HOME=str(made.archive / "hf"))


def test_a_hub_that_cannot_be_reached_is_one_line(made):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        assert "check the network" in failure(made, closed.getsockname()[1])
