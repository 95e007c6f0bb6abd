"""A whole run through a gateway, with cut streams and a token that expires, beside one that met neither."""

import gzip
from dataclasses import replace

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.engine.vlm import retry
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import logs_in, model_file


def test_it_scores_the_same_keeps_its_reasoning_and_stores_no_credential(tmp_path, undisturbed, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)
    monkeypatch.setenv("TEAM", "made-up-team-4711")
    next_token = ["sh", "-c", 'echo >> "$0"; echo "made-up-token-$(wc -l < "$0" | tr -d " ")"', str(tmp_path / "runs")]
    gateway = {"api_key": None, "api_key_command": next_token, "headers": {"X-Team": "${TEAM}"}, "revision": "r"}
    with MockServer(MockSettings(api_key="made-up-token-2", reasoning=True)) as server:
        server.script("cut", "ok", "cut")
        model = model_file(tmp_path, server.base_url, **gateway)
        config = clawfleet.RunConfig(
            output=tmp_path / "out" / "first", model_config=model, cache=tmp_path / "out" / "cache", **undisturbed.flags
        )
        first = clawfleet.run(replace(config, model_args=["stream=true"]))
        sent = server.counts["requests"]
        cached = clawfleet.run(replace(config, output=tmp_path / "out" / "cached"))
    assert (server.counts["requests"], server.counts["cut"], (tmp_path / "runs").read_text()) == (sent, 2, "\n\n")
    assert results_in(first.output) == undisturbed.files
    for result in first, cached:
        replies = [call.reply for log in logs_in(result.output) for call in log.calls]
        assert replies and all("simulated model" in reply.reasoning for reply in replies)
    for path in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"made-up-t" not in data, path
