"""Episodes, the rate policy and a provider on a virtual clock."""

import heapq
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass

from clawfleet.bench.plan.simulation import VirtualClock
from clawfleet.engine.vlm.retry import MAX_BACKOFF_S
from clawfleet.schedulers.rate import RateLimits, RatePolicy

TOKENS = 2000  # of the mean request
TRIP_S = 0.02  # there and back, so that requests overtake each other and refusals come late


@dataclass(kw_only=True)
class Provider:
    latency_s: float = 1.0  # the median
    sigma: float = 0.4
    per_s: float = math.inf  # mean requests
    burst_s: float = 1.0
    by_tokens: bool = False
    cap: float = math.inf
    hints: str = "none"  # or "exact", or "seconds"
    strays: float = 0.0  # the share refused whatever the pace
    hangs: float = 0.0
    slots: float = math.inf  # the rest queue
    shared: bool = False  # beyond the slots, all slow down instead
    down: tuple[float, float] = (0, 0)

    def __post_init__(self):
        self.serving, self.free_at = 0, []
        self.allowance, self.refilled = math.inf, -1.0

    @property
    def mean_s(self):
        return self.latency_s * math.exp(self.sigma**2 / 2)

    def refusal(self, tokens, now, rng):
        """None admits the request; otherwise the hint, or 0."""
        cost = tokens / TOKENS if self.by_tokens else 1
        depth = max(self.per_s * self.burst_s, 1)
        self.allowance, self.refilled = min(depth, self.allowance + (now - self.refilled) * self.per_s), now
        if self.serving >= self.cap or rng.random() < self.strays:
            wait_s = 1.0
        elif self.allowance < cost:
            wait_s = (cost - self.allowance) / self.per_s
        else:
            self.allowance -= cost
            return None
        return {"none": 0, "exact": wait_s, "seconds": math.ceil(wait_s)}[self.hints]

    def takes_s(self, now, timeout_s, rng):
        seconds = self.latency_s * rng.lognormvariate(0, self.sigma)
        if rng.random() < self.hangs:
            return math.inf
        if self.shared or self.slots == math.inf:
            return seconds * max(1, (self.serving + 1) / self.slots)
        begins = max(now, heapq.heappop(self.free_at)) if len(self.free_at) >= self.slots else now
        heapq.heappush(self.free_at, max(begins, min(begins + seconds, now + timeout_s)))  # dropped if its client left
        return begins + seconds - now


class Run:
    """`episodes` are live until `calls` have been made, so that the last slow episode does not blur the rate."""

    def __init__(self, *providers, episodes, calls, seed=0, **limits):
        self.clock, self.rng = VirtualClock(1), random.Random(seed)
        self.limits = RateLimits(**{"timeout_s": 600, "retry_deadline_s": 120} | limits)
        self.policy = RatePolicy(self.limits, lambda: self.clock.now, len(providers))
        self.providers, self.left = providers, calls
        self.log = []  # of each try: when it was sent, its endpoint, its ending, its tokens
        self.stopped, self.took_s = False, 0.0
        self._queue, self._names, self._alarm, self._granted = deque(), map(str, itertools.count()), math.inf, {}
        for _ in range(episodes):
            self.clock.start(self._episode())
        self.clock.run()
        self.endings = Counter(ending for _, _, ending, _ in self.log)
        self.refused = self.endings["throttled"] / len(self.log)

    @property
    def per_s(self):
        """Answers a second, until the last call was begun."""
        return sum(ending == "answered" and at <= self.took_s for at, _, ending, _ in self.log) / self.took_s

    def _episode(self):
        clock, rng = self.clock, self.rng
        while self.left > 0:
            self.left -= 1
            self.took_s = clock.now
            name, tokens = next(self._names), TOKENS * rng.uniform(0.5, 1.5)
            for retries in itertools.count():
                yield lambda resume, name=name, tokens=tokens: self._acquire(name, tokens, resume)
                sent, index = clock.now, self._granted.pop(name)
                ending, hint_s = yield from self._exchange(self.providers[index], tokens)
                self.log.append((sent, index, ending, tokens))
                self.policy.end(name, ending, wait_s=hint_s, tokens=round(tokens))
                self.stopped |= ending != "answered" and self.policy.is_unavailable
                self._dispatch()
                if self.stopped:
                    return
                if ending == "answered":
                    break
                yield clock.sleep(min(hint_s or 0.5 * 2 ** min(retries, 9), MAX_BACKOFF_S) * rng.uniform(1, 1.25))

    def _exchange(self, provider, tokens):
        clock, rng = self.clock, self.rng
        yield clock.sleep(TRIP_S * rng.uniform(0.4, 0.6))
        if provider.down[0] <= clock.now < provider.down[1]:
            return "transient", None
        ending, hint_s = "throttled", provider.refusal(tokens, clock.now, rng)
        if hint_s is None:
            seconds = provider.takes_s(clock.now, self.limits.timeout_s, rng)
            provider.serving += 1
            yield clock.sleep(min(seconds, self.limits.timeout_s))
            provider.serving -= 1
            ending = "answered" if seconds < self.limits.timeout_s else "timeout"
        yield clock.sleep(TRIP_S * rng.uniform(0.4, 0.6))
        return ending, hint_s

    def _acquire(self, name, tokens, resume):
        self._queue.append((name, tokens, resume))
        self._dispatch()

    def _dispatch(self):
        while self._queue and not self.stopped:
            name, tokens, resume = self._queue[0]
            if delay := self.policy.delay(name):
                if self.clock.now + delay + 1e-3 < self._alarm:
                    self._alarm = self.clock.now + delay
                    self.clock.sleep(delay + 1e-6)(self._wake)
                return
            self._queue.popleft()
            self._granted[name] = self.policy.send(name, tokens / 2)  # a poor guess
            resume()

    def _wake(self):
        if self._alarm <= self.clock.now:
            self._alarm = math.inf
        self._dispatch()


def hidden_limit(provider, episodes, seed=0):
    """The shares of the limit used and of tries refused, over 100 calls an episode or two minutes, if that is more."""
    limit = min(provider.per_s, provider.cap / (provider.mean_s + TRIP_S))
    run = Run(provider, episodes=episodes, calls=round(max(100 * episodes, 120 * limit)), seed=seed)
    return run.per_s / limit, run.refused
