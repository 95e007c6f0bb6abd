"""A model config's `serve` key: the command that starts the model's server, and presets for the usual servers.

`driver/model_servers.py` runs the command. This module also identifies the weights that the command names.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator

from clawfleet.engine.vlm.secrets import names_credential, split_credentials
from clawfleet.utils.strict_model import StrictModel
from clawfleet.utils.validation import user_path

HOST = "127.0.0.1"
UNSTARTED_URL = f"http://{HOST}:0/v1"  # the address of a server that has no port yet

_PLACEHOLDER = re.compile(r"\{(port|key|key_file|model|weights|gpus|gpu_share)\}")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[\w.-]+)?")  # llama.cpp may add a quantisation
_KEY_FLAG = re.compile(r"--(api[-_]key|hf[-_]token)(=.*)?")
# A flag or variable, and its value. Shorter values are switches or placeholders, such as "none" or "EMPTY".
_SETTING = re.compile(r"""(?<!\S)(--?\w[\w-]*[= ]|[A-Z][A-Z\d_]*=)(?=["']?([^\s"'-][^\s"']{5,}))""")
_PATH_SETTING = re.compile(r".*(file|path|dir)", re.IGNORECASE)
_WEIGHTS_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".jinja")  # a chat template decides answers too
_WEIGHTS_FLAGS = ("--quantization", "--kv-cache-dtype", "--chat-template", "--enable-lora", "--lora")
_CHANGES_ANSWERS = re.compile(  # parts of the names of flags that `resource_args` may not hold
    "parser|template|reasoning|quantiz|dtype|revision|lora|mmproj|tokenizer|generation-config|overrides|mm-processor"
)
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16

Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class ServerPreset(NamedTuple):
    program: str
    arguments: str  # split at spaces before the placeholders are filled in
    env: Mapping[str, str]
    install: str
    key_file: str = "{key}"  # the text of the file that `{key_file}` names


# Each makes the server listen on loopback only, export metrics, and count cached tokens in its replies.
PRESETS = {
    "vllm": ServerPreset(
        "vllm",
        f"serve {{weights}} --served-model-name {{model}} --host {HOST} --port {{port}} "
        "--tensor-parallel-size {gpus} --gpu-memory-utilization {gpu_share} --enable-prompt-tokens-details",
        {"VLLM_API_KEY": "{key}"},
        "pip install vllm",
    ),
    "sglang": ServerPreset(
        "sglang",
        f"serve --model-path {{weights}} --served-model-name {{model}} --host {HOST} --port {{port}} "
        "--tp-size {gpus} --mem-fraction-static {gpu_share} --enable-metrics --enable-cache-report --config {key_file}",
        {},
        "pip install sglang",
        key_file='api-key: "{key}"\n',  # it reads no key from the environment
    ),
    "llama.cpp": ServerPreset(
        "llama-server",
        # By default its four slots share one context, and all their requests fail whenever that overflows.
        f"--model {{weights}} --alias {{model}} --host {HOST} --port {{port}} --metrics --parallel 4 --ctx-size 49152",
        {"LLAMA_API_KEY": "{key}"},
        "conda install -c conda-forge llama.cpp",
    ),
}
_SET_BY_PRESETS = {
    **dict.fromkeys(("--host", "--port"), "to choose the address, start the server yourself and give base_url"),
    **dict.fromkeys(("--served-model-name", "--alias"), "it is the config's model"),
    **dict.fromkeys(("--tensor-parallel-size", "--tp-size", "--tp", "-tp"), "give serve.gpus instead"),
}
# SGLang's share covers only weights and KV cache, whereas vLLM's includes activations and CUDA graphs too.
_SGLANG_OVERHEAD = 0.08


class ServeConfig(StrictModel):
    preset: Literal["vllm", "sglang", "llama.cpp"] | None = None
    command: tuple[Word, ...] = ()
    program: Word | None = None  # a preset's executable, if that is not on PATH
    weights: Word | None = None  # a file, a folder or a Hugging Face repository; the model's name by default
    args: tuple[Word, ...] = ()
    resource_args: tuple[Word, ...] = ()  # like `args`, but they change no answer, and so may change on a resume
    env: Annotated[dict[Annotated[str, Field(pattern=r"^\w+$")], Word], Field(repr=False)] = {}  # noqa: RUF012
    cwd: Word = "."  # where the server runs, and so where relative paths start
    gpus: Annotated[int | None, Field(ge=0, le=64)] = None  # for each replica
    gpu_memory_gb: Annotated[float | None, Field(gt=0, le=1e5)] = None  # decides `gpus`, if that is not given
    max_replicas: Annotated[int, Field(ge=1, le=64)] = 64
    startup_timeout_s: Annotated[float, Field(gt=0, le=1e6)] = 3600.0  # it may have to download the weights
    max_restarts: Annotated[int, Field(ge=0, le=1000)] = 3

    @property
    def secrets(self) -> list[str]:
        """The credentials in `env`, such as a Hugging Face token."""
        return [secret for secret in split_credentials(self.env)[1] if "{key" not in secret]

    def identity(self) -> dict[str, Any]:
        """The settings that can change an answer. `weights` is left out, since `weights_revisions` identifies it."""
        settings = self.model_dump(mode="json", include={"preset", "command", "args"}, exclude_defaults=True)
        env = {name: value for name, value in self.env.items() if not split_credentials({name: value})[1]}
        return settings | ({"env": env} if env else {})

    def weights_changes(self, model: str) -> list[str]:
        """How the served weights may differ from the ones that were published under the model's name."""
        flags = {*_flags((*self.command, *self.args, *self.resource_args))}
        changes = [f"server flag {flag}" for flag in _WEIGHTS_FLAGS if flag in flags]
        if self.weights and Path(self.weights).name.lower() != Path(model).name.lower():
            changes.append(f"weights {Path(self.weights).name}")
        return changes

    def in_folder(self, folder: Path) -> "ServeConfig":
        """The config with `cwd` resolved from the folder of the model config's file."""
        return self.model_copy(update={"cwd": str((folder / user_path(self.cwd)).resolve())})

    def command_line(self, model: str, *, port: int | str, gpus: int, gpu_share: float, key_file: str) -> list[str]:
        """The words of the command. `gpu_share` is how much of each GPU's memory the server may take."""
        words = list(self.command)
        if self.preset:
            words = [self.program or PRESETS[self.preset].program, *PRESETS[self.preset].arguments.split()]
        if self.preset == "llama.cpp" and self._is_hub_name(self.weights or model):
            words[words.index("--model")] = "--hf-repo"
        if self.preset == "sglang":
            gpu_share -= _SGLANG_OVERHEAD
        values = {"port": port, "gpus": max(gpus, 1), "gpu_share": f"{gpu_share:.2f}", "key_file": key_file}
        values |= {"model": model, "weights": self.weights or model}
        return [_expand_home(_fill(word, values)) for word in (*words, *self.args, *self.resource_args)]

    def environment(self, *, port: int, key: str, key_file: str) -> dict[str, str]:
        """The variables to add to the server's environment."""
        variables = {**(PRESETS[self.preset].env if self.preset else {}), **self.env}
        if self.program and os.sep in self.program:  # vLLM and SGLang run `ninja` from their own environment
            variables["PATH"] = f"{self._path(self.program).parent}{os.pathsep}{self._env('PATH') or os.defpath}"
        values = {"port": port, "key": key, "key_file": key_file}
        return {name: _fill(value, values) for name, value in variables.items()}

    def key_file_text(self, key: str) -> str:
        return _fill(PRESETS[self.preset].key_file, {"key": key}) if self.preset else key

    def missing_input(self, model: str) -> str | None:
        """Names a folder, program or weights file that the command needs and this machine lacks."""
        if not Path(self.cwd).is_dir():
            return f"serve.cwd: {self.cwd} is not a folder"
        program, *arguments = self._words(model)
        if not shutil.which(self._path(program) if os.sep in program else program, path=self._env("PATH")):
            if not self.preset or self.program:
                return f"serve.{'program' if self.program else 'command'}: found no program {program!r}"
            return (
                f"serve: {program} is not on PATH; install it in an environment of its own "
                f"({PRESETS[self.preset].install}), and add that to the end of PATH or set serve.program"
            )
        files = [word for word in arguments if word.endswith(".gguf")] if self.preset == "llama.cpp" else []
        if self.preset and not self._is_hub_name(weights := self.weights or model):
            files.append(weights)
        for name in files:
            if not self._exists(name):
                return f"serve: found no weights at {os.path.normpath(self._path(name))}"
        return None

    def weights_revisions(self, model: str) -> list[str]:
        """A digest of each weights file or folder that the command names, and the commit of each Hub repository.

        A commit is read from the Hugging Face cache, so it is current only once the server has loaded the model.
        """
        words = self._words(model)[1:]
        branch = next((value for flag, value in pairwise(words) if flag == "--revision"), "main")
        revisions = [
            self._revision_of(word, branch) for word in words if word != model or self.weights in (None, model)
        ]
        return list(dict.fromkeys(filter(None, revisions)))

    def _revision_of(self, word: str, branch: str) -> str | None:
        path = self._path(word)
        with suppress(OSError):  # most words are not paths, and some are too long to be one
            if path.suffix in _WEIGHTS_SUFFIXES and path.is_file():
                return _digest([path])
            if word and (path / "config.json").is_file():
                files = [each for each in path.iterdir() if each.suffix in (*_WEIGHTS_SUFFIXES, ".json")]
                return _digest(sorted(files))
        if not (name := _HUB_NAME.fullmatch(word)):
            return None
        home = self._env("HF_HOME") or f"{self._env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        cache = self._path(self._env("HF_HUB_CACHE") or f"{home}/hub")
        with suppress(OSError):
            return f"{word}@{(cache / f'models--{name[1]}'.replace('/', '--') / 'refs' / branch).read_text().strip()}"
        return f"{word}@{branch}" if word == self.weights or re.fullmatch("[0-9a-f]{40}", branch) else None

    def _words(self, model: str) -> list[str]:
        """The command's words, with each `--flag=value` split in two."""
        line = self.command_line(model, port=0, gpus=1, gpu_share=1, key_file="")
        return [part for word in line for part in (word.split("=", 1) if word.startswith("--") else [word])]

    def _env(self, name: str) -> str | None:
        return self.env.get(name) or os.environ.get(name)

    def _is_hub_name(self, name: str) -> bool:
        return bool(_HUB_NAME.fullmatch(name)) and not (name.endswith(_WEIGHTS_SUFFIXES) or self._exists(name))

    def _path(self, name: str) -> Path:
        return Path(self.cwd, _expand_home(name))

    def _exists(self, name: str) -> bool:
        return os.access(self._path(name), os.F_OK)

    @field_validator("preset", mode="before")
    @classmethod
    def _accept_either_spelling(cls, value: Any) -> Any:
        return "llama.cpp" if value == "llamacpp" else value

    @field_validator("command", "args", "resource_args", mode="before")
    @classmethod
    def _validate_words(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            raise ValueError('expected a list of words, such as ["--max-model-len", "32768"]; no shell splits them')
        words = [str(word) if type(word) in (int, float) else word for word in value]
        if _holds_key([word for word in words if isinstance(word, str)]):
            raise ValueError("other users can read a command line, so give a key in env, or use {key_file}")
        return words

    @field_validator("env", mode="before")
    @classmethod
    def _validate_env(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "CUDA_VISIBLE_DEVICES" in value:
            raise ValueError(
                "clawfleet sets CUDA_VISIBLE_DEVICES for each server; to choose GPUs, set it for clawfleet"
            )
        return {name: str(each) if type(each) in (int, float) else each for name, each in value.items()}

    @model_validator(mode="after")
    def _validate_command(self) -> "ServeConfig":
        if bool(self.preset) == bool(self.command):
            raise ValueError(f"give either a command or a preset ({', '.join(PRESETS)})")
        if self.command and self.program:
            raise ValueError("program goes with a preset; a command's first word is its program")
        if self.command and not any("{port}" in word for word in (*self.command, *self.args, *self.env.values())):
            raise ValueError("the command or env must hold {port}, where the server is to listen")
        for flag in _flags((*self.args, *self.resource_args)) if self.preset else ():
            if flag in _SET_BY_PRESETS or (flag == "--config" and self.preset == "sglang"):
                raise ValueError(f"the preset sets {flag}; {_SET_BY_PRESETS.get(flag, 'use args, or give a command')}")
        for flag in filter(_CHANGES_ANSWERS.search, _flags(self.resource_args)):
            raise ValueError(f"{flag} can change the answers, so it belongs in args, not in resource_args")
        return self


def _holds_key(words: list[str]) -> bool:
    """A flag that is named like a credential may also take the path of a file, which is no secret."""
    found = split_credentials({"words": words})[1]
    settings = [(name.strip("-= "), value) for name, value in _SETTING.findall(" ".join(words))]
    found += [value for name, value in settings if names_credential(name, value) and not _PATH_SETTING.fullmatch(name)]
    has_secret = any(not each.startswith(("/", "~", ".", "{", "$")) for each in found)
    return has_secret or any("{key}" in word or _KEY_FLAG.fullmatch(word) for word in words)


def _flags(words: tuple[str, ...]) -> Iterator[str]:
    return (word.partition("=")[0].replace("_", "-") for word in words if word.startswith("-"))


def _expand_home(word: str) -> str:
    return f"{Path.home()}{word[1:]}" if word.startswith("~/") else word


def _fill(text: str, values: Mapping[str, object]) -> str:
    """Replaces the known placeholders. Other braces stay, since many flags take JSON."""
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), text)


def _digest(files: list[Path]) -> str:
    """A digest of each file's size and of 16 MB spread evenly over it, since reading 70 GB would take minutes."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(f"{size}\0".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"digest {digest.hexdigest()[:16]}"
