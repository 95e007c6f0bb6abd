"""The release's file queue: requests are written to a folder, and a separate worker that holds the key answers them.

The layout of the folder and its files is the one that the release's workers expect. The functions that touch files
block, so `FileQueue` runs them on a thread.
"""

import asyncio
import errno
import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, FaultKind, classify_error, status_of_error_code, wait_hint
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, join_texts, too_deep
from clawfleet.engine.vlm.providers.wire import (
    MAX_RESPONSE_BYTES,
    Json,
    as_object,
    chat_reasoning,
    error_outcome,
    finish_fault,
    first_object,
    make_reply,
    too_large,
)
from clawfleet.engine.vlm.secrets import scrub_message

_SCHEMA = "humanclaw_vlm_queue_request_v1"
_STAGES = {"planner": "planner_skill", "verifier": "verifier"}
_MISCONFIGURED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)

# The status at the start of an SDK's exception text: "Error code: 429 - ..." or "429 RESOURCE_EXHAUSTED. ...".
_STATUS = re.compile(r"(?:[\w.]{1,60}: )?(?:Error code: |HTTP )?([45]\d\d)\b")
_COUNT = re.compile(r"\b(prompt_tokens|completion_tokens|num_reasoning_tokens|total_tokens)=(\d{1,18})")
_TOP_LEVEL_USAGE = (
    *("prompt_tokens", "completion_tokens", "num_reasoning_tokens", "total_tokens"),
    *("input_tokens", "output_tokens", "visible_output_tokens", "reasoning_tokens"),
    *("thoughts_token_count", "completion_tokens_details"),
)
# A worker that reports `num_reasoning_tokens` leaves them out of its `completion_tokens`.
_RENAMED = {"completion_tokens": "output_tokens", "num_reasoning_tokens": "reasoning_tokens"}


def read_queue_response(response: Any) -> Reply | Fault:
    """Reads a parsed `response.json`. A worker's error is a fault, unless it forwards the provider's refusal."""
    if not isinstance(response, dict) or too_deep(response):
        return Fault("transient", "the worker's response is not a JSON object", unanswered=True)
    choice = first_object(response.get("choices"))
    if error := response.get("error") or choice.get("error") or (response.get("object") == "error" and response):
        rule = classify_error(_status(error), str(error), retry_after=False)
        detail, wait_s = as_object(error).get("message") or error, wait_hint({}, 0.0, throttled=False, body=str(error))
        return error_outcome(rule, response, _usage(response), "the worker failed", str(detail), wait_s)
    message = as_object(choice.get("message"))
    text = str(response.get("content") or message.get("content") or "")
    blocked = as_object(response.get("promptFeedback")).get("blockReason")
    reason = response.get("finish_reason") or choice.get("finish_reason") or blocked
    if not blocked and (fault := finish_fault(reason, choice)):
        return fault
    refused = bool(message.get("refusal") or blocked)
    tier, reasoning = response.get("service_tier"), chat_reasoning(response)
    return make_reply(response, text, reason, _usage(response), refused=refused, tier=tier, reasoning=reasoning)


def _status(error: Any) -> int:
    if isinstance(error, dict):
        return status_of_error_code(error.get("code") or error.get("type"))
    match = _STATUS.match(str(error))
    return status_of_error_code(match and match[1])


def _usage(response: dict[str, Any]) -> dict[str, Any]:
    usage = response.get("usage")
    if isinstance(usage, str):
        usage = {name: int(count) for name, count in _COUNT.findall(usage)} or None
    if not isinstance(usage, dict):
        return {key: response[key] for key in _TOP_LEVEL_USAGE if key in response}
    if _RENAMED.keys() <= usage.keys() and not {"output_tokens", "visible_output_tokens"} & usage.keys():
        return {_RENAMED.get(key, key): value for key, value in usage.items()}
    return usage


def _submit(folder: Path, config: ModelConfig, call_id: str, request: Request, stage: str, step: int) -> None:
    """Writes a request's folder and moves it into `pending`, so that a worker never sees half of it."""
    draft = folder / "tmp" / call_id
    for needed in (folder / "pending", folder / "done", draft):
        needed.mkdir(parents=True, exist_ok=True)
    content: list[Json] = []
    images: list[Json] = []
    for part in join_texts(request):
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            name = f"image_{len(images) + 1:02d}.png"
            (draft / name).write_bytes(part.png)
            content.append({"type": "image_url", "image_url": {"stored_image_file": name, "media_type": "image/png"}})
            images.append({"image_file": name, "media_type": "image/png", "bytes": len(part.png)})
    document = {
        "schema": _SCHEMA,
        "call_id": call_id,
        "model": config.model,
        "messages": [{"role": "user", "content": content}],
        "images": images,
        "max_tokens": config.max_tokens,
        "temperature": config.temperature,
        "reasoning_budget_tokens": config.reasoning_budget_tokens,
        "response_format": config.response_format,
        "stage": stage,
        "episode_step": step,
        "created_time": time.time(),
        "pid": os.getpid(),
    }
    text = json.dumps(document, ensure_ascii=False, indent=2) + "\n"
    (draft / "request.json").write_bytes(text.encode(errors="replace"))
    draft.replace(folder / "pending" / call_id)


def collect(folder: Path, call_ids: Collection[str]) -> dict[str, Reply | Fault]:
    """Returns the outcomes that have arrived, and deletes their folders. One listing serves all the calls."""
    outcomes = {}
    with suppress(OSError):  # a network file system may be back by the next poll
        for done in (folder / "done").iterdir():
            if done.name in call_ids and (outcome := _read(done / "response.json")):
                outcomes[done.name] = outcome
                for state in ("pending", "in_progress", "done"):  # in this order, or a worker might answer again
                    shutil.rmtree(folder / state / done.name, ignore_errors=True)
    return outcomes


def _withdraw(folder: Path, call_id: str) -> None:
    """Removes a request that no worker has claimed, so that nobody pays for an answer that will not be read."""
    with suppress(OSError):
        (folder / "pending" / call_id).replace(folder / "tmp" / call_id)
    shutil.rmtree(folder / "tmp" / call_id, ignore_errors=True)


def _read(path: Path) -> Reply | Fault | None:
    """The outcome in a response file, or None while it is unreadable: on NFS, a name can appear before its content."""
    try:
        if path.stat().st_size > MAX_RESPONSE_BYTES:
            return too_large(MAX_RESPONSE_BYTES)
        response = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return read_queue_response(response)


class FileQueue:
    """Serves any number of concurrent requests on one event loop. It needs no closing."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._folder = Path(config.queue_dir or "")
        self._numbers = itertools.count()
        # One dedicated thread: a stalled mount blocks nothing else, and a withdrawal runs after its submission.
        self._files = ThreadPoolExecutor(1, "file-queue")
        self._waiting: dict[str, asyncio.Future[Reply | Fault]] = {}
        self._abandoned: set[str] = set()  # a late answer to one of these is deleted
        self._poller: asyncio.Task[None] | None = None

    async def send(self, request: Request, context: RequestContext) -> Reply | Fault:
        started = time.monotonic()
        try:
            outcome = await asyncio.wait_for(self._exchange(request, context), self._config.timeout_s)
        except asyncio.TimeoutError:
            outcome = Fault("timeout", f"no worker answered within {self._config.timeout_s:g} s (timeout_s)")
        except OSError as error:
            kind: FaultKind = "config" if error.errno in _MISCONFIGURED else "transient"
            outcome = Fault(kind, f"cannot write a request: {error.strerror}")
        if isinstance(outcome, Fault):
            message = scrub_message(f"queue {self._folder}: {outcome.message}")
            return Fault(outcome.kind, message, outcome.wait_s, outcome.unanswered)
        return replace(outcome, latency_s=time.monotonic() - started)

    async def _exchange(self, request: Request, context: RequestContext) -> Reply | Fault:
        stage, step = _STAGES.get(context.stage, "unknown"), context.step
        call_id = f"{next(self._numbers):06d}_step{step:04d}_{stage}_{uuid.uuid4().hex[:10]}"
        loop = asyncio.get_running_loop()
        answer = self._waiting[call_id] = loop.create_future()
        poller = self._poller = self._poller or asyncio.create_task(self._poll())
        try:
            await loop.run_in_executor(self._files, _submit, self._folder, self._config, call_id, request, stage, step)
            return await answer
        except BaseException:
            self._files.submit(_withdraw, self._folder, call_id)
            self._abandoned.add(call_id)
            raise
        finally:
            del self._waiting[call_id]
            if not self._waiting:
                poller.cancel()
                self._poller = None

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(self._config.poll_interval_s)
            found = await loop.run_in_executor(self._files, collect, self._folder, {*self._waiting, *self._abandoned})
            self._abandoned.difference_update(found)
            for call_id, outcome in found.items():
                if (answer := self._waiting.get(call_id)) and not answer.done():
                    answer.set_result(outcome)
