"""The presets, with the real harnesses and the simulated provider.

They run if CLAWFLEET_LIVE_HARNESSES names those that are on the PATH, as in "pi,codex".
"""

import json
import os

import pytest

import clawfleet
from clawfleet.driver.outside import proxy
from tests.driver.support import logs_in, model_file

CASES = [("codex", "openai_responses"), ("pi", "openai_responses")]
CASES += [("pi", backend) for backend in ("openai_compatible", "anthropic", "gemini")]
MCP_RESOURCE_TOOLS = {"list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"}


@pytest.fixture
def run(server, tmp_path):
    def run(agent, backend, **flags):
        if agent not in os.environ.get("CLAWFLEET_LIVE_HARNESSES", ""):
            pytest.skip(f"CLAWFLEET_LIVE_HARNESSES does not name {agent}")
        model = model_file(tmp_path, server.base_url, backend=backend)
        flags |= {"episodes": "builtin:1", "max_steps": 3, "serial": True}
        return clawfleet.run(clawfleet.RunConfig(output=tmp_path / "run", agent=agent, model_config=model, **flags))

    return run


@pytest.mark.parametrize(("agent", "backend"), CASES)
def test_a_harness_plays_with_the_episodes_tools_and_no_others(run, server, monkeypatch, agent, backend):
    requests, send = [], proxy.ModelProxy.send

    def spy(self, wire_format, request, *rest):
        requests.append(request)
        return send(self, wire_format, request, *rest)

    monkeypatch.setattr(proxy.ModelProxy, "send", spy)
    result = run(agent, backend, images=4, observe="depth")
    assert result.complete and len(logs_in(result.output)[0].moves) == 3 and "not isolated" not in result.differences
    assert result.bill["calls"] == server.counts["replies"] == server.counts["streams"]
    assert (requests[0].images, requests[-1].images) == (2, 4)
    for request in requests:
        entries = json.loads(request.body)["tools"]
        names = {t.get("function", t)["name"] for entry in entries for t in entry.get("functionDeclarations", [entry])}
        assert all(name.startswith("mcp__humanclaw") for name in names - MCP_RESOURCE_TOOLS)


@pytest.mark.parametrize(("agent", "backend"), CASES[:2])
@pytest.mark.parametrize("event", ["prose", "truncated", "refusal", "unauthorized"])
def test_a_bad_answer_ends_a_harness_early_but_a_fault_does_not(run, server, agent, backend, event):
    server.script("ok", event)
    result = run(agent, backend)
    if event == "unauthorized":
        assert not result.episodes and "401" in result.cause
    else:
        assert result.complete and result.health["turns_ended_early"] == 1
