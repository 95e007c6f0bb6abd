"""An outside agent's processes: starting them, keeping their output, and ending them all."""

import asyncio
import codecs
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from clawfleet.actors.janitor import kill, with_descendants
from clawfleet.engine.agent.harnesses import TOKEN_VARIABLE
from clawfleet.engine.vlm.secrets import MASK
from clawfleet.utils.markup import printable

_GRACE_S = 3.0  # between SIGTERM and SIGKILL
_POLL_S = 0.02
_READ_BYTES = 1 << 16
_LAST_WORDS_CHARS = 300


class AgentProcess:
    """Leads a session of its own, so that Ctrl-C does not reach it and its children can be found."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        stdin: Path,
        log: Callable[[str], None],
    ) -> None:
        """Raises `OSError` if it cannot be started."""
        self._token, self._log, self._tail = variables[TOKEN_VARIABLE], log, ""
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        with stdin.open("rb") as source:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=variables,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert self._process.stdout
        self.pid, self._output = self._process.pid, self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        asyncio.get_running_loop().add_reader(self._output, self._read)

    @property
    def status(self) -> int | None:
        """None while it runs, and below 0 if a signal ended it."""
        return self._process.poll()

    def describe_exit(self) -> str:
        self._read()
        status = self.status or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        last = self._tail.strip().rpartition("\n")[2][-_LAST_WORDS_CHARS:]
        return f"the agent {how}" + (f": {printable(last).rstrip('.')}" if last else "")

    async def stop(self) -> None:
        """Ends it, and all that it has started. Even if this is cancelled, they are killed."""
        try:
            self._signal_group(signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_S
            while self.status is None and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
        finally:
            await asyncio.shield(asyncio.to_thread(self._kill_all))
            self._read()
            asyncio.get_running_loop().remove_reader(self._output)
            self._output.close()

    def _kill_all(self) -> None:
        """A child may have left the process group, so those that have inherited the token are looked for too."""
        everyone = psutil.process_iter(["environ"])
        marked = [each for each in everyone if (each.info["environ"] or {}).get(TOKEN_VARIABLE) == self._token]
        strays = with_descendants(marked)
        self._signal_group(signal.SIGKILL)
        kill(strays)
        self._process.wait()

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._output.fileno(), _READ_BYTES)):
                asyncio.get_running_loop().remove_reader(self._output)
            elif text := self._decode(data).replace(self._token, MASK):
                self._tail = (self._tail + text)[-_READ_BYTES:]
                self._log(text)
