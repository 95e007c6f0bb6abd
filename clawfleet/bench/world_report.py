"""The world benchmark's table and plot."""

from pathlib import Path
from typing import Any

from clawfleet.bench import report

_STAGES = {"physics": "physics", "contacts": "contacts", "render": "render", "png": "PNG"}


def text(result: dict[str, Any]) -> str:
    ms = result["ms"]
    rows = [["", "ms: median (min–max)", "share"]]
    for name, label in _STAGES.items():
        rows.append([label, report.show_spread(ms[name], ".1f"), f"{ms[name]['median'] / ms['step']['median']:.0%}"])
    for name, label in ("step", "one step"), ("step_cpu", "one step, CPU time"), ("open", "open a further world"):
        rows.append([label, report.show_spread(ms[name], ".1f"), ""])
    lines = [report.heading(result), _workload(result), "", report.table(rows), ""]
    lines.append(f"the first world, with imports: {result['first_world_s']:.2f} s")
    if result["further_scene_s"]:
        lines.append(f"the first world of each further scene: {report.show_spread(result['further_scene_s'], '.2f')} s")
    lines.append(f"memory of each further live world: {result['further_world_mb']:.0f} MB")
    return "\n".join(lines)


def plot(result: dict[str, Any], path: Path) -> None:
    bars = _STAGES | {"step": "one step", "open": "open a world"}
    figures = [result["ms"][name] for name in bars]
    medians = [figure["median"] for figure in figures]
    whiskers = [[abs(figure[end] - figure["median"]) for figure in figures] for end in ("min", "max")]
    with report.plot(path, f"The {result['world']} world on {result['hardware']['cpu']}") as (axes,):
        drawn = axes.barh(list(bars.values()), medians, xerr=whiskers, color=["C0"] * len(_STAGES) + ["C1", "C7"])
        axes.bar_label(drawn, fmt="%.1f", padding=4)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xlabel("ms: median and range of the repeats")


def _workload(result: dict[str, Any]) -> str:
    settings = result["workload"] | {"metrics": "on" if result["workload"]["metrics"] else "off"}
    return ", ".join(f"{name} {value}" for name, value in {"world": result["world"], **settings}.items())
