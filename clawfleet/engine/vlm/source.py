"""`ModelSource`: a model as the user gives it, by a config file or by a name such as `openai/gpt-5.5`, with overrides.

A name stands for a config with the paper's settings.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clawfleet.engine.release.paper import TABLE_2, published_row
from clawfleet.engine.vlm.config import ModelConfig, resolve_model_config
from clawfleet.engine.vlm.environment import variable_value
from clawfleet.engine.vlm.overrides import apply_overrides
from clawfleet.engine.vlm.providers.registry import AZURE_V1
from clawfleet.engine.vlm.secrets import is_distinctive
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object, suggest_key, user_path

_PAPER_DEFAULTS = {"max_tokens": 1200, "temperature": 0.0, "response_format": {"type": "json_object"}}
_HOSTED: dict[str, dict[str, Any]] = {
    "openai": {"backend": "openai_compatible", "max_tokens_parameter": "max_completion_tokens"},
    "openai-responses": {"backend": "openai_responses"},
    "azure": {"backend": "azure_openai", "max_tokens_parameter": "max_completion_tokens"},
    "anthropic": {"backend": "anthropic"},
    "google": {"backend": "gemini"},
    "vertex": {"backend": "gemini_vertex"},
    "bedrock": {"backend": "anthropic_bedrock"},
    "openrouter": {
        "backend": "openai_compatible",
        "base_url": "https://openrouter.ai/api/v1",
        "api_key_env": "OPENROUTER_API_KEY",
        "reasoning_budget_parameter": "reasoning.max_tokens",
    },
}
# The variables for the address and the key of a server that is already running.
_SELF_HOSTED = {
    "vllm": ("VLLM_BASE_URL", "VLLM_API_KEY"),
    "sglang": ("SGLANG_BASE_URL", "SGLANG_API_KEY"),
    "llamacpp": ("LLAMACPP_BASE_URL", "LLAMA_API_KEY"),
}
_BARE_HOST = re.compile(r"https?://[^/?#]+/?")
# What a row of Table 2 becomes where the vendor's API does not take the row's own settings.
_API_SETTINGS: dict[str, dict[str, Any]] = {
    "GPT-5.5": {"send_temperature": False, "reasoning_budget_tokens": None, "reasoning_effort": "low"},
    "Claude-4.8": {"send_temperature": False},
}
_LENGTH = ("--max-model-len", "32768")
_QWEN = (*_LENGTH, "--reasoning-parser", "qwen3")
# How vLLM serves the open models of Table 2, as in configs/models/paper/.
_VLLM_SETTINGS: dict[str, dict[str, Any]] = {
    "Gemma-4-31B": {"args": _LENGTH, "gpu_memory_gb": 75},
    "Qwen3.6-27B": {"args": _QWEN, "gpu_memory_gb": 65},
    "Qwen3.5-27B": {"args": _QWEN, "gpu_memory_gb": 65},
    "Qwen3.6-35B-A3B": {"args": _QWEN, "gpu_memory_gb": 84},
    "InternVL3.5-38B": {"args": _LENGTH, "gpu_memory_gb": 92},
}
_TRUSTED_CODE = "OpenGVLab/InternVL3_5-38B"  # it needs its own code to load; another owner's copy is not trusted


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Exactly one of `file` and `name` is given. `overrides` is what `parse_overrides` returns."""

    file: str | Path | Mapping[str, Any] | None = None  # a config file, or its keys
    name: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.name):
            raise InputError("--model: give either a model's name here, or a file in --model-config")

    def __str__(self) -> str:
        """How a message names it."""
        if isinstance(self.file, Mapping):
            return "model config"
        return f"model config {user_path(self.file)}" if self.file else f"--model {self.name}"

    def fields(self) -> dict[str, Any]:
        """The keys that the file gives or the name stands for, with the overrides set. They are not validated."""
        if isinstance(self.file, Mapping):
            return apply_overrides(self.file, self.overrides)
        if self.file:
            return apply_overrides(read_object(user_path(self.file), "model config"), self.overrides)
        fields = apply_overrides(_named_fields(str(self.name), self.overrides), self.overrides)
        url = fields.get("base_url")
        if str(self.name).partition("/")[0] in _SELF_HOSTED and isinstance(url, str) and _BARE_HOST.fullmatch(url):
            fields["base_url"] = f"{url.rstrip('/')}/v1"  # these servers print their address without it
        return fields

    def load(self, keyless: bool = False) -> ModelConfig:
        """The validated config. With `keyless`, no API key is required or kept, as for `load_model_config`."""
        fields = self.fields()
        for key in "model", "revision":  # a commit's short hash may be all digits
            if type(self.overrides.get(key)) is int:
                fields[key] = str(fields[key])
        if "api_key" in self.overrides:
            raise InputError("-M api_key: a key would be visible to others here; name its variable in api_key_env")
        if isinstance(queue := self.overrides.get("queue_dir"), str) and queue:
            fields["queue_dir"] = str(user_path(queue).absolute())  # typed paths start at the working directory
        folder = Path() if isinstance(self.file, Mapping) else user_path(self.file or "").parent
        try:
            config = resolve_model_config(fields, folder, keyless)
        except ValueError as error:
            raise self.error(str(error)) from None
        for key, value in self.overrides.items():
            if any(secret in json.dumps(value, default=str) for secret in filter(is_distinctive, config.secrets)):
                advice = "write ${VARIABLE}, in single quotes" if key.startswith("headers") else "use a config file"
                raise InputError(f"-M {key}: holds a credential, which would be visible to others; {advice}")
        return config

    def error(self, problem: str) -> InputError:
        """The error for a problem of the form "key: cause". It names `-M KEY` if an override set that key."""
        place, _, cause = problem.partition(": ")
        for key in reversed(list(self.overrides)):
            parent, _, name = key.rpartition(".")
            if f"{place}.".startswith(f"{key}."):
                return InputError(f"-M {problem}")
            if problem.startswith(f"unknown key {key.partition('.')[0]!r}"):
                return InputError(f"-M {key}: {problem}")
            if key.startswith(f"{place}.") and (not cause.startswith("unknown key") or repr(name) in cause):
                return InputError(f"-M {key}: {cause if parent == place else problem}")
        return InputError(f"{self}: {problem}")


def _named_fields(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    provider, _, model = name.strip().partition("/")
    if provider not in (providers := [*_HOSTED, *_SELF_HOSTED]) or not model:
        advice = suggest_key(provider, providers) if provider not in providers else None
        advice = "a file goes in --model-config" if name.endswith(".json") else advice
        advice = advice or f"the providers are {', '.join(providers)}"
        raise InputError(f"--model: expected PROVIDER/NAME, such as openai/gpt-5.5, found {name!r:.80}; {advice}")
    title = published_row(ModelConfig.model_construct(model=model))
    route = _HOSTED.get(provider) or _self_hosted(provider, model, title, overrides)
    if provider == "vertex" and model.startswith("claude"):
        route = {"backend": "anthropic_vertex"}
    if provider == "azure" and not variable_value(overrides.get("api_version_env", "AZURE_OPENAI_API_VERSION")):
        route = route | {"api_version": AZURE_V1}
    return _PAPER_DEFAULTS | (_paper_settings(title, overrides) if title else {}) | route | {"model": model}


def _self_hosted(provider: str, model: str, title: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A running server if its address is known, and otherwise one that clawfleet starts."""
    url_variable, key_variable = _SELF_HOSTED[provider]
    wants_serve = any(key.partition(".")[0] == "serve" and value is not None for key, value in overrides.items())
    url = overrides.get("base_url") or variable_value(url_variable)
    if url and not wants_serve:
        return {"backend": "openai_compatible", "base_url": url, "api_key_env": key_variable}
    if overrides.get("serve", {}) is None:
        raise InputError(f"-M serve: without it, give the server's address in -M base_url or ${url_variable}")
    serve: dict[str, Any] = {} if "serve.command" in overrides else {"preset": provider}
    if serve and provider == "vllm":
        serve |= _VLLM_SETTINGS.get(title or "", {})
        if model == _TRUSTED_CODE:
            serve["args"] = (*serve["args"], "--trust-remote-code")
    return {"backend": "openai_compatible", "serve": serve}


def _paper_settings(title: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a row of Table 2."""
    row = TABLE_2[title]
    settings: dict[str, Any] = {"max_tokens": row.max_tokens, "reasoning_budget_tokens": row.reasoning_budget_tokens}
    settings |= _API_SETTINGS.get(title, {}) | ({} if row.json_mode else {"response_format": None})
    if "reasoning_effort" in overrides:  # it takes the place of the row's budget
        settings["reasoning_budget_tokens"] = None
    return settings
