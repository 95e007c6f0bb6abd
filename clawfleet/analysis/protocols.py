"""Which protocol a HumanCLAW run used, that is, how its agent was asked for actions. Every table says so."""

from collections import defaultdict
from collections.abc import Iterable

from clawfleet.analysis.base import RunResult
from clawfleet.engine.agent.kinds import kind_of
from clawfleet.engine.store.manifest import read_manifest

PAPER_PROTOCOL = "planner-verifier"


def protocol_name(result: RunResult) -> str:
    if result.from_release:
        return "not recorded"
    settings = read_manifest(result.output).settings
    if result.protocol:
        return result.protocol + " over MCP" * kind_of(settings.agent).outside
    if settings.agent == "planner":
        return PAPER_PROTOCOL if settings.verifier else "planner without verifier"
    return "scripted baseline" if kind_of(settings.agent).is_baseline else "custom agent"


def protocol_sentence(runs: Iterable[tuple[str, str]]) -> str:
    """Takes each run's name and protocol. The runs of the most common protocol are not named if they are many."""
    names = defaultdict(list)
    for name, protocol in runs:
        names[protocol].append(name)
    if len(names) < 2:
        return "".join(f"Protocol: {protocol}." for protocol in names)
    common = max(names, key=lambda protocol: len(names[protocol]))
    if len(names[common]) > 2:
        del names[common]
        names[common] = ["the others"]
    return f"Protocol: {'; '.join(protocol + ' for ' + ' and '.join(own) for protocol, own in names.items())}."
