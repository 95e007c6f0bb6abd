"""The spans of one launch, and the figures that they add up to."""

from array import array
from typing import Any

import numpy as np

from clawfleet.engine.timing import EPISODE, STAGES, Span

KINDS = (*STAGES, EPISODE)
_ROW = np.dtype(
    [(name, float) for name in ("job", "kind", "lead_s", "began", "ended", "taken", "done", "cpu_s", "batch")]
)
_PERCENTILES = (50, 95, 99)


class Timeline:
    def __init__(self) -> None:
        self._numbers = array("d")  # 72 bytes a span: some 35 MB for a full split

    def add(self, span: Span) -> None:
        self._numbers.extend((span.job_id, KINDS.index(span.stage), *span[2:-1], *span.service))

    def rows(self) -> np.ndarray:
        """A call was served from `taken` to `done`."""
        return np.array(self._numbers).view(_ROW)

    def stages(self, since: float, until: float) -> dict[str, dict[str, Any]]:
        """Of the calls that ended in that time. `busy_s` and `cpu_s` count a batch once; the others, for each call."""
        rows = self.rows()
        rows = rows[(since < rows["ended"]) & (rows["ended"] <= until)]
        return {kind: _figures(own) for index, kind in enumerate(STAGES) if len(own := rows[rows["kind"] == index])}


def _figures(rows: np.ndarray) -> dict[str, Any]:
    service = rows["done"] - rows["taken"]
    queue = np.maximum(rows["ended"] - rows["began"] - service, 0)
    return {
        "calls": len(rows),
        "queue_s": _distribution(queue),
        "service_s": _distribution(service),
        "busy_s": round(float(np.sum(service / rows["batch"])), 6),
        "cpu_s": round(float(np.sum(rows["cpu_s"] / rows["batch"])), 6),
        "lead_s": round(float(rows["lead_s"].sum()), 6),
        "mean_batch": round(len(rows) / float(np.sum(1 / rows["batch"])), 2),
        "max_batch": int(rows["batch"].max()),
    }


def _distribution(seconds: np.ndarray) -> dict[str, float]:
    points = dict(zip((f"p{p}" for p in _PERCENTILES), np.percentile(seconds, _PERCENTILES), strict=True))
    return {name: round(float(value), 6) for name, value in {"total": seconds.sum(), **points}.items()}
