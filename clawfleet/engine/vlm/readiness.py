"""Waiting for a model server that is still starting."""

import asyncio
import time
from collections.abc import Callable

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import RETRIED, Fault
from clawfleet.engine.vlm.transport import Transport

POLL_S = 1.0
_PROBE_S = 5.0


async def wait_until_ready(config: ModelConfig, seconds: float, say: Callable[[str], None]) -> Fault | None:
    """Waits for every base URL, for about `seconds` at most. The fault says why none is ready."""
    if config.backend == "filesystem_queue":
        return None  # its requests wait for their worker
    transport, deadline = Transport(config), time.monotonic() + seconds

    async def wait(index: int) -> Fault | None:
        said = False
        while (fault := await transport.probe(index, _PROBE_S)) and fault.kind in RETRIED:
            if (left_s := deadline - time.monotonic()) <= 0:
                return Fault(fault.kind, f"{fault.message}; still not ready after {seconds:g} s")
            if not said:
                say(f"Waiting up to {seconds:g} s for {fault.message}")
                said = True
            await asyncio.sleep(min(POLL_S, left_s))
        return fault

    try:
        faults = await asyncio.gather(*map(wait, range(config.endpoint_count)))
    finally:
        await transport.close()
    if all(faults):
        return faults[0]
    for fault in filter(None, faults):
        say(f"Not waiting any longer for {fault.message}")
    return None
