"""The presets `--agent codex` and `--agent pi`: how each harness is configured and started for one episode.

A preset keeps the harness's own system prompt and loop. It turns off every tool but the episode's, and everything that
would use the network. Nothing here holds the episode's token, which the harness reads from its environment.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SERVER_NAME = "humanclaw"
TOKEN_VARIABLE = "CLAWFLEET_MCP_TOKEN"
_PROVIDER = "clawfleet"
_DAY_S = 86_400  # for the harness's timeouts, since a request may wait long for a permit; clawfleet's own apply


class HarnessContext(NamedTuple):
    home: Path
    root_url: str  # of the server
    wire_format: str  # the name of the provider's module
    model: str
    max_tokens: int
    context_window: int
    images: Sequence[Path]  # of the first message, whose text is on standard input


class HarnessSetup(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]
    files: dict[Path, str]


@dataclass(frozen=True, kw_only=True)
class Harness:
    package: str  # on npm
    backend: str | None = None  # the only one whose format it speaks
    set_up: Callable[[HarnessContext], HarnessSetup]
    offline: dict[str, str] = field(default_factory=dict)  # variables that keep it from the network


_PI_APIS = {
    "openai": ("openai-completions", "/v1"),
    "openai_responses": ("openai-responses", "/v1"),
    "anthropic": ("anthropic-messages", ""),
    "gemini": ("google-generative-ai", "/v1beta"),
}


def _set_up_pi(context: HarnessContext) -> HarnessSetup:
    folder, (api, path) = context.home / ".pi", _PI_APIS[context.wire_format]
    limits = {"contextWindow": context.context_window, "maxTokens": context.max_tokens}
    provider = {"baseUrl": context.root_url + path, "api": api, "apiKey": f"${TOKEN_VARIABLE}"}
    server = {"url": f"{context.root_url}/mcp", "headers": {"Authorization": f"Bearer ${{{TOKEN_VARIABLE}}}"}}
    files: dict[str, Any] = {
        "models.json": {
            "providers": {
                _PROVIDER: provider | {"models": [{"id": context.model, "input": ["text", "image"], **limits}]}
            }
        },
        "mcp.json": {"mcpServers": {SERVER_NAME: server | {"exposure": "direct", "timeout": _DAY_S}}},
        "settings.json": {
            "defaultProvider": _PROVIDER,
            "defaultModel": context.model,
            "cacheWarming": "off",
            "httpIdleTimeoutMs": 0,
            "images": {"autoResize": False},
            "retry": {"enabled": False, "provider": {"timeoutMs": 1000 * _DAY_S}},
        },
    }
    arguments = [
        *("--print", "--no-session", "--tools", f"mcp__{SERVER_NAME}__*"),
        *("--no-extensions", "--extension", "builtin:mcp", "--no-skills", "--no-prompt-templates"),
        *("--no-context-files", "--no-approve", *(f"@{image}" for image in context.images)),
    ]
    texts = {folder / name: json.dumps(content) for name, content in files.items()}
    return HarnessSetup(arguments, {"PI_CODING_AGENT_DIR": str(folder)}, texts)


_CODEX_FEATURES_OFF = (
    *("shell_tool", "unified_exec", "shell_snapshot", "view_image", "image_generation", "browser_use", "computer_use"),
    *("apps", "plugins", "remote_plugin", "tool_suggest", "hooks", "goals", "sleep_tool"),
    *("daemon_auto_start", "enable_request_compression", "api_key_model_discovery", "unbounded_connection_retries"),
)


def _set_up_codex(context: HarnessContext) -> HarnessSetup:
    folder, provider, server = context.home / ".codex", f"model_providers.{_PROVIDER}", f"mcp_servers.{SERVER_NAME}"
    settings = {
        # The proxy sets the real name. One that Codex knows would switch on that model's own tools, such as
        # `apply_patch`, which no setting turns off.
        "model": _PROVIDER,
        "model_provider": _PROVIDER,
        "model_context_window": context.context_window,
        "approval_policy": "never",
        "sandbox_mode": "read-only",
        "web_search": "disabled",
        "project_doc_max_bytes": 0,
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "agents.enabled": False,
        "tools.experimental_request_user_input.enabled": False,
        "skills.bundled.enabled": False,
        **{f"features.{feature}": False for feature in _CODEX_FEATURES_OFF},
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": f"{context.root_url}/v1",
        f"{provider}.env_key": TOKEN_VARIABLE,
        f"{provider}.request_max_retries": 0,
        f"{provider}.stream_max_retries": 0,
        f"{provider}.stream_idle_timeout_ms": 1000 * _DAY_S,
        f"{server}.url": f"{context.root_url}/mcp",
        f"{server}.bearer_token_env_var": TOKEN_VARIABLE,
        f"{server}.required": True,
        f"{server}.default_tools_approval_mode": "approve",
        f"{server}.startup_timeout_sec": _DAY_S,
        f"{server}.tool_timeout_sec": _DAY_S,
    }
    toml = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    images = [f"--image={image}" for image in context.images]
    arguments = ["exec", *images, "--skip-git-repo-check", "--ephemeral", "--color", "never", "-"]
    return HarnessSetup(arguments, {"CODEX_HOME": str(folder)}, {folder / "config.toml": toml})


HARNESSES = {
    "codex": Harness(
        package="@openai/codex",
        backend="openai_responses",
        set_up=_set_up_codex,
    ),
    "pi": Harness(
        package="@earendil-works/pi-coding-agent",
        set_up=_set_up_pi,
        offline={"PI_OFFLINE": "1"},
    ),
}
