"""The agents that `--agent` can name, and what each one needs and accepts."""

from typing import Literal, NamedTuple

TOOLS_PROTOCOL = "native-actions-v2"
BARE_PROTOCOL = "bare"
COMMAND_AGENT = "command"  # what `--agent-command` starts
CONNECTED_AGENT = "connected"  # whatever connects to `serve-env`


class AgentKind(NamedTuple):
    model: Literal["required", "optional", "none"]
    protocol: str | None = None  # if it is not the paper's
    images: int | None = None  # the default of `--images`, if the agent takes that flag
    conversation: bool = False  # whether each request repeats the one before and adds to it
    outside: bool = False  # whether it is another program, which acts over MCP

    @property
    def is_baseline(self) -> bool:
        return self.model == "none"

    @property
    def is_isolated(self) -> bool:
        """False for a user's own program, which could read the goals or the key. Presets have no tool that can."""
        return not self.outside or self.model == "required"


AGENT_KINDS = {
    "planner": AgentKind("required", images=1),
    "tools": AgentKind("required", TOOLS_PROTOCOL, images=50, conversation=True),
    "bare": AgentKind("required", BARE_PROTOCOL),
    "oracle": AgentKind("none"),
    "random": AgentKind("none"),
    "codex": AgentKind("required", TOOLS_PROTOCOL, images=50, conversation=True, outside=True),
    "pi": AgentKind("required", TOOLS_PROTOCOL, images=50, conversation=True, outside=True),
    COMMAND_AGENT: AgentKind("optional", TOOLS_PROTOCOL, conversation=True, outside=True),
    CONNECTED_AGENT: AgentKind("optional", TOOLS_PROTOCOL, conversation=True, outside=True),
}
NAMED_AGENTS = [name for name in AGENT_KINDS if name not in (COMMAND_AGENT, CONNECTED_AGENT)]  # as `--agent` lists them
_CUSTOM = AgentKind("optional")


def kind_of(agent: object) -> AgentKind:
    """Anything but a built-in agent's name is taken for a user's own agent."""
    return AGENT_KINDS.get(agent, _CUSTOM) if isinstance(agent, str) else _CUSTOM


def is_custom(agent: object) -> bool:
    return kind_of(agent) is _CUSTOM
