"""A bound on the depth of JSON from a model, so that whatever is kept can be written out again."""

from typing import Any

MAX_DEPTH = 64


def too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True
