"""The folders of a file queue, as the release's workers expect them. Every function here blocks."""

import json
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, Request, joined
from clawfleet.engine.vlm.queue_response import read_queue_response
from clawfleet.engine.vlm.wire import MAX_RESPONSE_BYTES, Json

SCHEMA = "humanclaw_vlm_queue_request_v1"


def submit(folder: Path, config: ModelConfig, call_id: str, request: Request, stage: str, step: int) -> None:
    """A worker sees the whole request or none of it."""
    draft = folder / "tmp" / call_id
    for needed in (folder / "pending", folder / "done", draft):
        needed.mkdir(parents=True, exist_ok=True)
    content: list[Json] = []
    images: list[Json] = []
    for part in joined(request):
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            name = f"image_{len(images) + 1:02d}.png"
            (draft / name).write_bytes(part.png)
            content.append({"type": "image_url", "image_url": {"stored_image_file": name, "media_type": "image/png"}})
            images.append({"image_file": name, "media_type": "image/png", "bytes": len(part.png)})
    document = {
        "schema": SCHEMA,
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
    """The outcomes that have arrived, whose folders are then deleted. One listing serves any number of calls."""
    outcomes = {}
    with suppress(OSError):  # a network file system may be back by the next look
        for done in (folder / "done").iterdir():
            if done.name in call_ids and (outcome := _read(done / "response.json")):
                outcomes[done.name] = outcome
                for state in ("pending", "in_progress", "done"):  # in this order, or a worker might answer again
                    shutil.rmtree(folder / state / done.name, ignore_errors=True)
    return outcomes


def withdraw(folder: Path, call_id: str) -> None:
    """Takes back a request that no worker has claimed, so that nobody pays for an answer that will not be read."""
    with suppress(OSError):
        (folder / "pending" / call_id).replace(folder / "tmp" / call_id)
    shutil.rmtree(folder / "tmp" / call_id, ignore_errors=True)


def _read(path: Path) -> Reply | Fault | None:
    """None while it is unreadable: over NFS a name can arrive before its content."""
    try:
        if path.stat().st_size > MAX_RESPONSE_BYTES:
            return Fault(
                "request", f"the response is larger than the limit of {MAX_RESPONSE_BYTES >> 20} MiB", unanswered=True
            )
        response = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return read_queue_response(response)
