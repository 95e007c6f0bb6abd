"""A worker for a file queue, which passes each request on to the simulated provider."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path

import aiohttp

from clawfleet.engine.vlm.chat import chat_part
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.wire import Json

_POLL_S = 0.02


class QueueWorker:
    """It holds the key, as a real one does, and reports the provider's errors in the words of OpenAI's SDK."""

    def __init__(self, folder: Path, base_url: str, key: str | None) -> None:
        self._folder = folder
        self._url = f"{base_url}/chat/completions"
        self._headers = {"Authorization": f"Bearer {(key or 'EMPTY').strip()}"}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=no_limit)
        self._tasks.add(asyncio.create_task(self._watch()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()

    async def _watch(self) -> None:
        while True:
            for call in self._claim():
                self._tasks.add(task := asyncio.create_task(self._answer(call)))
                task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(_POLL_S)

    def _claim(self) -> list[Path]:
        claimed = []
        for pending in sorted(self._folder.glob("pending/*")):
            with suppress(OSError):  # another worker was first, or the request was withdrawn
                (self._folder / "in_progress").mkdir(exist_ok=True)
                claimed.append(pending.replace(self._folder / "in_progress" / pending.name))
        return claimed

    async def _answer(self, call: Path) -> None:
        try:
            async with self._session.post(self._url, json=_request(call)) as response:
                said = await response.text()
            answer = said if response.ok else json.dumps({"error": f"Error code: {response.status} - {said}"})
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        done = self._folder / "done" / call.name
        done.mkdir(parents=True, exist_ok=True)
        (done / "response.json").write_text(answer, encoding="utf-8")


def _request(call: Path) -> Json:
    fields = json.loads((call / "request.json").read_bytes())
    for part in (part for message in fields["messages"] for part in message["content"]):
        if "image_url" in part:
            part |= chat_part(Image((call / Path(part["image_url"]["stored_image_file"]).name).read_bytes()))
    return {name: fields[name] for name in ("model", "messages", "max_tokens")}
