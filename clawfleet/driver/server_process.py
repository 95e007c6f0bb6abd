"""One process of a model server that clawfleet runs: its port, key, GPUs and log, and the wait until it is ready."""

import asyncio
import os
import random
import secrets
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from pydantic import SecretStr

from clawfleet.actors.janitor import marker_environment, start_janitor
from clawfleet.engine.vlm.checks import OtherModelServed, probe_model
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.secrets import Redactor
from clawfleet.engine.vlm.serve import HOST
from clawfleet.engine.vlm.transport import Transport
from clawfleet.schedulers.gpus import ServerGpu
from clawfleet.utils.markup import printable

POLL_S = 0.2
OTHER_MODEL_S = 15.0  # how long a starting server may list only other models, as it may while it loads an adapter
_PORTS = range(20_000, 30_000)  # above Ray's workers, and below the ports that Linux gives to outgoing connections
_TAIL_LINES, _LINE_CHARS = 20, 300
_HEALTH_INTERVAL_S, _REFUSING_S = 5.0, 30.0
_GPU_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits")
_GPU_QUERY_S = 30


class ServerFailure(Exception):
    """A server did not start, or has stopped working. The message continues "the server ..."."""


def visible_gpus(rendering: Collection[int] = ()) -> list[ServerGpu]:
    """The GPUs that a child process could use. `rendering` has the positions of those that the fleet uses.

    PyTorch is not asked, since the server has an environment of its own and ours may have no CUDA.
    """
    listing = ""
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(_GPU_QUERY, capture_output=True, text=True, timeout=_GPU_QUERY_S, check=True).stdout
    rows = [row for line in listing.splitlines() if len(row := line.split(", ")) == 4]
    # A MIG instance, or a GPU whose memory is shared with the CPU's, has no figures here.
    memory = {name: (int(a) << 20, int(b) << 20) for *names, a, b in rows if (a + b).isdigit() for name in names}
    names = os.environ.get("CUDA_VISIBLE_DEVICES", " ".join(row[0] for row in rows)).replace(",", " ").split()
    names = [name for name in dict.fromkeys(names) if name not in ("-1", "NoDevFiles", "none")]
    return [ServerGpu(name, *memory.get(name, (0, 0)), index in rendering, index) for index, name in enumerate(names)]


def with_address(model: ModelConfig, replicas: int, taken: set[int]) -> ModelConfig:
    """The config with a random key, and a free port for each replica. The ports are added to `taken`."""
    urls: list[str] = []
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        if port not in taken and _is_free(port):
            taken.add(port)
            urls.append(f"http://{HOST}:{port}/v1")
        if len(urls) == replicas:
            break
    return model.model_copy(update={"base_url": tuple(urls), "api_key": SecretStr(secrets.token_hex(24))})


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as trial:
        trial.bind((HOST, port))
        return True
    return False


class ServerProcess:
    """Runs `model.serve` at the model's one base URL. A janitor ends the process if the driver is killed."""

    def __init__(
        self, model: ModelConfig, gpus: Sequence[ServerGpu], log: Path, environment: Mapping[str, str]
    ) -> None:
        """Starts the process, or raises `ServerFailure`. With no `gpus` it is shown none."""
        assert model.serve and model.api_key and model.endpoint.port
        self._model, self._serve, self._log = model, model.serve, log
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        mark, port, key = secrets.token_hex(16), model.endpoint.port, model.api_key.get_secret_value()
        try:
            private = Path(mkdtemp(prefix="clawfleet-server-"))
            self._janitor = start_janitor(mark, [private])
        except OSError as error:
            raise ServerFailure(f"could not be started: {error}") from None
        key_file, share = str(private / "key.yaml"), min((gpu.share for gpu in gpus), default=ServerGpu("").share)
        self.command = self._serve.command_line(
            model.model, port=port, gpus=len(gpus), gpu_share=share, key_file=key_file
        )
        variables = {"PYTHONUNBUFFERED": "1"} | self._serve.environment(port=port, key=key, key_file=key_file)
        if all(gpu.name for gpu in gpus):  # a machine with no GPU has nameless ones, so that servers take turns
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in gpus)
            if "CUDA_VISIBLE_DEVICES" not in environment:  # the names are nvidia-smi's, but CUDA puts the fastest first
                variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        assert self._janitor.stdin
        try:
            Path(key_file).write_text(self._serve.key_file_text(key))
            self._process = subprocess.Popen(
                self.command,
                cwd=self._serve.cwd,
                env={**environment, **variables, **marker_environment(mark)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # Ctrl-C must not reach it, since the calls in flight are still answered
            )
        except OSError as error:
            self._janitor.communicate()
            raise ServerFailure(f"could not be started: {self.command[0]}: {error.strerror}") from None
        self._janitor.stdin.write(str(self._process.pid).encode())
        self._janitor.stdin.flush()
        self._copier = threading.Thread(target=self._copy_output, name="server log", daemon=True)
        self._copier.start()

    @property
    def last_lines(self) -> list[str]:
        """The end of its output, which is complete after `stop`."""
        return [printable(line)[:_LINE_CHARS] for line in self._tail.copy()]

    async def wait_until_ready(self) -> None:
        """Returns once it serves the config's model. Raises `ServerFailure`."""
        began = own_at = time.monotonic()
        async with Transport(self._model) as transport:
            while fault := await probe_model(self._model, transport):
                self._raise_if_ended(" while starting")
                if not isinstance(fault, OtherModelServed):
                    own_at = time.monotonic()
                elif time.monotonic() - own_at > OTHER_MODEL_S:
                    raise ServerFailure(f"is up, but {fault}")
                if time.monotonic() - began > (seconds := self._serve.startup_timeout_s):
                    raise ServerFailure(f"was not ready after {seconds:g} s (serve.startup_timeout_s): {fault}")
                await asyncio.sleep(POLL_S)
        self._raise_if_ended(" while starting")  # another program has answered on its port

    async def wait_for_exit(self) -> None:
        """Raises `ServerFailure` once the process has ended."""
        while True:
            self._raise_if_ended()
            await asyncio.sleep(POLL_S)

    async def wait_for_outage(self) -> None:
        """Raises `ServerFailure` once it has stopped answering, as when it hangs or a child of a script has died."""
        model, healthy_at = self._model, time.monotonic()
        refusing_s = min(_REFUSING_S, model.retry_deadline_s / 4)  # well before its requests are given up on
        async with Transport(model) as transport:
            while True:
                await asyncio.sleep(min(_HEALTH_INTERVAL_S, refusing_s / 2))
                # A busy server may be slow even at this, so it gets as long as a request would.
                if not (fault := await transport.probe(0, model.timeout_s)):
                    healthy_at = time.monotonic()
                elif time.monotonic() - healthy_at > refusing_s:
                    raise ServerFailure(f"has stopped answering: {fault}")

    def stop(self) -> None:
        """Ends the process and all that it has started, and waits until they have let go of their GPUs."""
        if self._janitor.returncode is None:
            self._janitor.communicate()
        self._process.kill()  # in case the janitor was itself killed
        self._process.wait()
        self._copier.join(1)

    def _raise_if_ended(self, when: str = "") -> None:
        if (code := self._process.poll()) is not None:
            how = (
                f"exited with status {code}"
                if code >= 0
                else f"was ended by signal {-code} ({signal.strsignal(-code)})"
            )
            raise ServerFailure(how + when)

    def _copy_output(self) -> None:
        """Copies its output to the log with the key masked, since SGLang, for one, prints all its settings."""
        assert self._process.stdout
        redactor = Redactor(self._model.secrets)
        self._append(
            f"--- {time.strftime('%Y-%m-%d %H:%M:%S')}, process {self._process.pid}: {shlex.join(self.command)}\n"
        )
        with self._process.stdout as output:
            for line in map(redactor.data, output):
                self._append(line)
                if line.strip():
                    self._tail.append(line.rstrip())

    def _append(self, text: str) -> None:
        # The output must be read even if the disk is full, or the server would block.
        with suppress(OSError), self._log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)
