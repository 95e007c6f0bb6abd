"""A simulated inference server with continuous batching and a bounded KV cache, for measuring how it is paced.

It schedules as vLLM does. Each step decodes one token of every running request and prefills a chunk of the newest. A
waiting request is admitted as soon as its prompt fits in the cache. When the cache is full, the newest running request
is preempted: it loses its cache, and is computed again. It has no clock of its own, so it can run on a virtual one.
"""

from collections import deque
from dataclasses import dataclass

_STEPS_AT_ONCE = 16  # decoding steps that are simulated together while nothing else can change


@dataclass(frozen=True, kw_only=True)
class MockHardware:
    """The defaults are round figures for a dense model of 27B parameters on one 80 GB GPU. They are not measured."""

    kv_tokens: int = 120_000
    max_running: int = 256
    chunk_tokens: int = 2048  # prefilled in one step
    step_s: float = 0.02  # to read the weights
    token_s: float = 1e-4  # to compute one token
    kv_token_s: float = 4e-8  # to read one token's KV cache


@dataclass(eq=False)
class MockSequence:
    """One request. `cached` counts the tokens that it holds in the KV cache."""

    name: str
    tokens: int  # of the prompt, and of the output so far
    output_left: int
    cached: int = 0


class MockInferenceEngine:
    def __init__(self, hardware: MockHardware) -> None:
        self.preemptions = 0
        self._hardware = hardware
        self._waiting: deque[MockSequence] = deque()
        self._running: list[MockSequence] = []

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting)

    def add(self, name: str, prompt_tokens: int, output_tokens: int) -> None:
        self._waiting.append(MockSequence(name, prompt_tokens, output_tokens))

    def abort(self, name: str) -> None:
        """Drops a request whose client has left."""
        self._waiting = deque(each for each in self._waiting if each.name != name)
        self._running = [each for each in self._running if each.name != name]

    def metrics(self) -> str:
        """The text of `/metrics`, with vLLM's names."""
        values = {
            "num_requests_running": len(self._running),
            "num_requests_waiting": len(self._waiting),
            "kv_cache_usage_perc": self._held() / self._hardware.kv_tokens,
            "num_preemptions_total": self.preemptions,
        }
        return "".join(f'vllm:{name}{{engine="0"}} {float(value)}\n' for name, value in values.items())

    def step(self) -> tuple[float, list[str]]:
        """Runs one or more steps. Returns the seconds that they take, and the requests that they finish."""
        hardware, held = self._hardware, self._held()
        held = self._preempt(held) if held + len(self._running) > hardware.kv_tokens else self._admit(held)
        decoding = [each for each in self._running if each.cached == each.tokens]
        prefilled = 0
        for each in self._running:
            chunk = min(each.tokens - each.cached, hardware.chunk_tokens - prefilled)
            each.cached += chunk
            prefilled += chunk
        steps = 1
        if decoding and not prefilled:
            room = (hardware.kv_tokens - held) // len(decoding)
            steps = max(1, min(_STEPS_AT_ONCE, room, *(each.output_left for each in decoding)))
        for each in decoding:
            each.cached = each.tokens = each.tokens + steps
            each.output_left -= steps
        finished = [each.name for each in decoding if each.output_left <= 0]
        if finished:
            self._running = [each for each in self._running if each.output_left > 0]
        seconds = hardware.step_s + hardware.token_s * (len(decoding) + prefilled) + hardware.kv_token_s * held
        return steps * seconds, finished

    def _held(self) -> int:
        return sum(each.tokens for each in self._running)

    def _preempt(self, held: int) -> int:
        while held + len(self._running) > self._hardware.kv_tokens:
            newest = self._running.pop()
            held, newest.cached = held - newest.tokens, 0
            self._waiting.appendleft(newest)
            self.preemptions += 1
        return held

    def _admit(self, held: int) -> int:
        hardware = self._hardware
        to_prefill = sum(each.tokens - each.cached for each in self._running)
        while self._waiting and len(self._running) < hardware.max_running and to_prefill < hardware.chunk_tokens:
            if held + len(self._running) + (tokens := self._waiting[0].tokens) >= hardware.kv_tokens:
                break
            self._running.append(self._waiting.popleft())
            held, to_prefill = held + tokens, to_prefill + tokens
        return held
