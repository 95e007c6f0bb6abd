"""Every recorded difference between runs that are shown side by side."""

import json
import re
from collections.abc import Sequence
from typing import Any

from clawfleet.analysis.arms import Arm
from clawfleet.analysis.markup import Table

Json = dict[str, Any]


def differing_settings(arms: Sequence[Arm]) -> dict[str, Json]:
    """Setting: {arm: value}. An arm that does not record the setting is left out of it."""
    known = {arm.name: _recorded(arm) for arm in arms}
    ours = {arm.name for arm in arms if arm.runs[0].is_ours}
    found = {}
    for setting in dict.fromkeys(setting for settings in known.values() for setting in settings):
        values = {
            name: settings.get(setting) for name, settings in known.items() if name in ours or setting in settings
        }
        first, *others = values.values()
        if any(other != first for other in others):
            found[setting] = values
    return found


def _recorded(arm: Arm) -> Json:
    """Where its runs or their launches had several values of one thing, it gives the list of them."""
    circumstances: dict[str, list[Any]] = {}
    for name, value in (pair for run in arm.runs for pair in run.circumstances):
        if value not in circumstances.setdefault(name, []):
            circumstances[name].append(value)
    found = {name: values[0] if len(values) == 1 else sorted(values, key=str) for name, values in circumstances.items()}
    seeds = {"seed": sorted(run.seed or 0 for run in arm.runs)} if arm.runs[0].is_ours else {}
    return arm.runs[0].settings | found | seeds


def settings_table(settings: dict[str, Json], arms: list[str]) -> Table:
    columns = [
        [name, *(_setting(values[arm]) if arm in values else "unknown" for arm in arms)]
        for name, values in settings.items()
    ]
    # Whichever are more go down the page.
    rows = (
        [["Setting", *arms], *columns]
        if len(arms) <= max(len(columns), 3)
        else [*map(list, zip(["Arm", *arms], *columns, strict=True))]
    )
    return "Settings that differ", rows


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting, value))
    if isinstance(value, str):
        return value[:12] if re.fullmatch("[0-9a-f]{64}", value) else value
    return "unset" if value is None else json.dumps(value)
