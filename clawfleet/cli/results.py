"""`clawfleet metrics`.

`clawfleet compare`.

`clawfleet report`.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_results, say
from clawfleet.driver.status import find_runs
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.errors import InputError
from clawfleet.utils.validation import user_path

if TYPE_CHECKING:
    from clawfleet.analysis.base import RunResult


@config_flags("release", "scene_dataset_config")
def metrics(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder, a folder of runs, or the release's output.")],
    as_json: AsJson = False,
    write_json: Annotated[bool, Option("--write-json", help="Also write metrics_summary.json there.")] = False,
    by: Annotated[
        list[str] | None,
        Option(metavar="KIND", help="Also break down by category, difficulty, scene, cause or all; may be repeated."),
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row for each scored episode.")] = None,
    jsonl: Annotated[Path | None, Option(metavar="FILE", help="Write the same rows as JSON Lines.")] = None,
    recompute: Annotated[bool, Option("--recompute", help="Score the journals again; changes no score file.")] = False,
    threshold: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="For --recompute, such as nav_distance_m=0.5; may be repeated."),
    ] = None,
    **flags: Any,
) -> None:
    """Print the paper's tables for a run, finished or not, and why its episodes failed."""
    from clawfleet.analysis import episodes
    from clawfleet.analysis import humanclaw as rescoring
    from clawfleet.analysis.episodes import analyse
    from clawfleet.analysis.results import load_all
    from clawfleet.utils.machine import usable_cpus

    if threshold and not recompute:
        raise InputError("--threshold: it needs --recompute")
    if recompute and write_json:
        raise InputError("--write-json: --recompute leaves a run's files alone; use --json, --csv or --jsonl")
    kinds, thresholds = episodes.parse_kinds(by or []), rescoring.parse_thresholds(threshold or [])
    csv, jsonl = _target("--csv", csv), _target("--jsonl", jsonl)
    if csv and csv == jsonl:
        raise InputError(f"--csv and --jsonl: both name {csv}")

    found = load_all(folder)
    results = found if isinstance(found, list) else [found]
    if write_json:
        _write_summaries(results)
    if len({run.name for run in results}) < len(results):  # as in a sweep
        results = [replace(run, name=run.output.relative_to(user_path(folder)).as_posix()) for run in results]
    if any(result.task == "react" for result in results) and (recompute or kinds or csv or jsonl):
        _export_scenes(results, csv, jsonl, refused="--recompute" if recompute else "--by" if kinds else None)
        csv = jsonl = None
    if recompute:
        results = rescoring.recompute(results, thresholds, usable_cpus())
    analyses = analyse(results, flags["release"], flags["scene_dataset_config"]) if kinds or csv or jsonl else []
    for path, write in (csv, episodes.write_csv), (jsonl, episodes.write_jsonl):
        if path:
            write(path, rows := [row for analysis in analyses for row in analysis.rows])
            say(f"{path}: {len(rows):,} rows")
    if not {"difficulty", "cause"} & set(kinds):
        for remark in episodes.analysis_notes(analyses) if csv or jsonl else ():
            say(remark)
    print_results(
        results if isinstance(found, list) else results[0],
        as_json,
        [{"breakdowns": episodes.breakdowns_as_json(one, kinds)} for one in analyses if kinds and as_json],
        episodes.format_breakdowns(analyses, kinds) if kinds and not as_json else "",
    )


def _export_scenes(results: "list[RunResult]", csv: Path | None, jsonl: Path | None, refused: str | None) -> None:
    from clawfleet.analysis import episodes
    from clawfleet.analysis.react.tables import SceneRow, scene_rows
    from clawfleet.analysis.results import require_one_task

    if refused:
        raise InputError(f"{refused}: is for HumanCLAW runs; ReactHuman's tables have their breakdowns without it")
    require_one_task(results)
    rows = scene_rows(results)
    for path, write in (csv, partial(episodes.write_csv, kind=SceneRow)), (jsonl, partial(episodes.write_jsonl)):
        if path:
            write(path, rows)
            say(f"{path}: {len(rows):,} rows")


def _write_summaries(results: "list[RunResult]") -> None:
    from clawfleet.analysis.results import SUMMARY, write_summary

    for result in results:
        if not write_summary(result):
            why = "the run has no metrics" if result.complete else "the run is not complete"
            say(f"{result.output / SUMMARY} was not written: {why}")


def _target(flag: str, given: Path | None) -> Path | None:
    """Checked before the work. No file of a run has either suffix, so a slip cannot replace one."""
    if given is None:
        return None
    path, suffix = Path(os.path.realpath(user_path(given))), f".{flag[2:]}"
    if path.exists() and not (path.is_file() and path.suffix.lower() == suffix):
        raise InputError(f"{flag} {given}: it exists, and only a {suffix} file is replaced")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{flag} {given}: {error.strerror}") from None
    return path


def compare(
    folders: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="Runs, folders of runs, or the release's output. The first is the baseline."),
    ],
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Compare only this rate, for a narrower interval; may be repeated."),
    ] = None,
    all_pairs: Annotated[
        bool, Option("--all-pairs", help="Compare each with every other, not only the first.")
    ] = False,
    all_steps: Annotated[bool, Option("--all-steps", help="List every episode that diverged.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX, not Markdown.")] = False,
    as_json: AsJson = False,
) -> None:
    """Paired differences between runs, with intervals. Runs that differ only in their seed are pooled."""
    from clawfleet.analysis import comparison
    from clawfleet.analysis.arms import load_arms
    from clawfleet.analysis.humanclaw import rate_named
    from clawfleet.analysis.results import TASK_ANALYSES

    if latex and as_json:
        raise InputError("--latex and --json: choose one")
    arms = load_arms(folders)
    task = TASK_ANALYSES[arms[0].runs[0].result.task]
    try:
        rates = list(dict.fromkeys(rate_named(name, task.columns) for name in metric or task.columns))
    except ValueError as error:
        raise InputError(f"--metric: {error}") from None
    found = comparison.compare(arms, rates, all_pairs)
    render = comparison.as_latex if latex else comparison.as_markdown
    print(json.dumps(found, indent=2) if as_json else render(found, all_steps))
    if any(not run.result.complete and not run.verdict for arm in arms for run in arm.runs):
        raise Exit(1)


@config_flags("release", "scene_dataset_config")
def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Runs, folders of runs, or the release's output, finished or not.")
    ],
    output: Annotated[
        Path | None,
        Option(metavar="DIR", help="The site.  [default: report/ in the run; of several, outputs/report]"),
    ] = None,
    steps: Annotated[bool, Option(help="Without the step viewer, a report is small and quick to write.")] = True,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Write a site that opens from disk: scores, causes of failure, and every episode step by step."""
    index = write_report(folders, output, steps, flags["release"], flags["scene_dataset_config"])
    print(json.dumps({"index": str(index), "url": index.as_uri()}, indent=2) if as_json else index.as_uri())


def write_report(
    folders: list[Path],
    output: Path | None = None,
    steps: bool = True,
    release: Path | None = None,
    dataset: Path | None = None,
) -> Path:
    from clawfleet.analysis.react.pages import react_report
    from clawfleet.analysis.report.humanclaw import humanclaw_report
    from clawfleet.analysis.report.writer import check_output, write_report_folder
    from clawfleet.utils.machine import usable_cpus

    output = user_path(output or (folders[0] if len(folders) == 1 else Path("outputs")) / "report")
    check_output(output)
    site = react_report(folders) if _holds_react(folders[0]) else humanclaw_report(folders, release, dataset)
    with ProgressMeter("episodes", "report") as meter:
        return write_report_folder(site, output, steps=steps, workers=usable_cpus(), progress=meter).resolve()


def _holds_react(folder: Path) -> bool:
    """By its first run. What is wrong with a folder shows when it is read in full."""
    with suppress(InputError):
        return read_manifest(find_runs(user_path(folder))[0]).settings.task == "react"
    return False
