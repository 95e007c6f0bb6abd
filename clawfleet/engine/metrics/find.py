"""FindSR: the target was in the image, and the planner said so on that same step."""

import re
from collections.abc import Sequence
from typing import Any

from clawfleet.engine.metrics.rules import PAPER_SCORING, Scoring

_ALIASES = {
    "bed": ("bed", "mattress"),
    "couch": ("couch", "sofa", "loveseat", "sectional"),
    "toilet": ("toilet", "commode"),
    "chair": ("chair", "armchair", "stool", "seat"),
    "tv": ("tv", "television", "screen", "monitor"),
    "potted_plant": ("potted plant", "plant", "flower pot", "flowerpot"),
}
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_NEGATOR = re.compile(r"\b(?:no|not|cannot|can't|don't|isn't|aren't|n't|without|unable|none)\b", re.IGNORECASE)


def acknowledges(category: str, visible_state: Any) -> bool:
    """The published scores rest on this loose rule: "bedroom" mentions a bed, and "never" does not negate."""
    words = ("target", *_ALIASES.get(category, (category.replace("_", " "),)))
    return any(
        any(word in sentence.lower() for word in words) and not _NEGATOR.search(sentence)
        for sentence in _SENTENCE_END.split(str(visible_state or "").strip())
    )


def find_scores(category: str, sightings: Sequence[tuple[int, Any]], rules: Scoring = PAPER_SCORING) -> dict[str, Any]:
    """`sightings` holds (target pixels, visible_state) for each decision."""
    said_in_view = [said for pixels, said in sightings if pixels >= rules.find_pixel_threshold]
    return {
        "find_sr": any(acknowledges(category, said) for said in said_in_view),
        "geo_find_sr": bool(said_in_view),
        "max_target_pixel_count": max((pixels for pixels, _ in sightings), default=0),
        "find_pixel_threshold": rules.find_pixel_threshold,
    }
