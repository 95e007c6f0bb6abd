"""Addresses of episodes in a report, for `compare` to link to."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

from clawfleet.analysis.arms import Arm
from clawfleet.analysis.report.runs import report_runs
from clawfleet.analysis.report.writer import MARKER
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object, user_path


@dataclass(frozen=True)
class ReportLinks:
    folder: Path
    names: dict[Path, str]  # the report's name for each run, by the run's resolved folder
    command: str | None = None  # writes the report, if no report holds these runs yet

    def episode(self, key: str, run: Path, beside: Path) -> str:
        """The viewer's address for an episode, with a second run beside it."""
        name, other = self.names[run.resolve()], self.names[beside.resolve()]
        state = {"key": key, "run": name, "with": other, "list": urlencode({"Run": name})}
        return f"{(self.folder.resolve() / 'episode.html').as_uri()}#{urlencode(state)}"


def default_report_folder(folders: Sequence[Path]) -> Path:
    return user_path((folders[0] if len(folders) == 1 else Path("outputs")) / "report")


def report_links(folders: Sequence[Path], arms: Sequence[Arm], report: Path | None = None) -> ReportLinks:
    """Links into a report that holds all these runs, or else into the one that `clawfleet report` would write.

    Unless `report` names the place, it looks in the default place, and then in the sweep that the first run is in.
    """
    runs = {run.result.output.resolve(): run.label.name for run in report_runs(arms)}
    default = user_path(report) if report else default_report_folder(folders)
    sweeps = [] if report else [parent / "report" for parent in next(iter(runs)).parents[:3]]
    for folder in default, *sweeps:
        if runs.keys() <= (names := _run_names(folder)).keys():
            return ReportLinks(folder, names)
    words = ["clawfleet", "report", *map(str, folders), *(["--output", str(report)] if report else [])]
    return ReportLinks(default, runs, shlex.join(words))


def _run_names(report: Path) -> dict[Path, str]:
    """The runs whose episodes a report can show. Empty if there is no such report."""
    with suppress(InputError, KeyError, AttributeError, ValueError):
        stored = read_object(report / MARKER, "report")["runs"]
        return {Path(os.path.realpath(report / folder)): name for folder, name in stored.items()}
    return {}
