"""Messages between the driver and an episode host, over a Unix socket.

The two always share a machine. A step takes four or five round trips, and a Ray call for each would cost both ends
over a millisecond of CPU.
"""

import asyncio
import pickle
import secrets
import socket
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from clawfleet.actors.plumbing import Outbox

_LENGTH_BYTES = 8  # in front of each pickled list of messages
_BUFFER_BYTES = 4 << 20


@contextmanager
def listen(folder: Path) -> Iterator[socket.socket]:
    """Only this user must be able to enter `folder`, since what arrives is unpickled."""
    path = folder / secrets.token_hex(4)  # short, as a socket's path may have 107 bytes
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            listener.listen(1)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


async def accept(listener: socket.socket) -> socket.socket:
    return (await asyncio.get_running_loop().sock_accept(listener))[0]


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)  # the other end is listening already, so this does not wait
    return connection


async def exchange(
    connection: socket.socket,
    outbox: Outbox[Any],
    handle: Callable[[Any], None],
    pace_s: Callable[[], float] = lambda: 0.0,
) -> None:
    """Sends what is put in `outbox` and gives `handle` what arrives, both in order, until the other end closes.

    `pace_s` gives the least time between two sends.
    """
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_BUFFER_BYTES)

    async def send() -> None:
        while True:
            data = pickle.dumps(await outbox.drain())
            if not writer.is_closing():
                writer.write(len(data).to_bytes(_LENGTH_BYTES, "big") + data)
            if seconds := pace_s():
                await asyncio.sleep(seconds)

    async def receive() -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES), "big")
                for message in pickle.loads(await reader.readexactly(length)):
                    handle(message)

    try:
        await first_to_end(send(), receive())
    finally:
        writer.transport.abort()


async def first_to_end(*work: Coroutine[Any, Any, Any]) -> None:
    """Runs all until one returns or raises, and then cancels the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
