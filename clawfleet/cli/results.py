"""The commands that read finished runs: `clawfleet metrics`, `compare` and `report`."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_results, say
from clawfleet.errors import InputError
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.validation import user_path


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
    from clawfleet.analysis import episodes, humanclaw
    from clawfleet.analysis.arms import in_sweep_order
    from clawfleet.analysis.results import SUMMARY, common_analysis, load_all, write_summary

    if threshold and not recompute:
        raise InputError("--threshold: it needs --recompute")
    if recompute and write_json:
        raise InputError("--write-json: --recompute leaves a run's files alone; use --json, --csv or --jsonl")
    kinds, thresholds = episodes.parse_kinds(by or []), humanclaw.parse_thresholds(threshold or [])
    csv, jsonl = _export_path("--csv", csv), _export_path("--jsonl", jsonl)
    if csv and csv == jsonl:
        raise InputError(f"--csv and --jsonl: both name {csv}")

    found = load_all(folder)
    results = in_sweep_order(folder, found) if isinstance(found, list) else [found]
    for result in results if write_json else ():
        if not write_summary(result):
            why = "the run has no metrics" if result.complete else "the run is not complete"
            say(f"{result.output / SUMMARY} was not written: {why}")
    if len({run.name for run in results}) < len(results):  # as in a sweep
        results = [replace(run, name=run.output.relative_to(user_path(folder)).as_posix()) for run in results]
    other = next((run for run in results if run.task != "humanclaw"), None)
    if other and (recompute or kinds):
        flag = "--recompute" if recompute else "--by"
        raise InputError(f"{flag}: is for HumanCLAW runs, and {other.output} is a {common_analysis([other]).title} run")
    if recompute:
        results = humanclaw.recompute(results, thresholds, usable_cpus())
    analyses = []
    if not other and (kinds or csv or jsonl):
        analyses = episodes.analyse(results, flags["release"], flags["scene_dataset_config"])
    if csv or jsonl:
        rows = (row for analysis in analyses for row in analysis.rows)
        table = common_analysis(results).export(results) if other else episodes.episode_table(rows)
        for path, write in (csv, episodes.write_csv), (jsonl, episodes.write_jsonl):
            if path:
                write(path, table)
                say(f"{path}: {len(table.rows):,} rows")
        if not {"difficulty", "cause"} & set(kinds):  # those breakdowns print the notes themselves
            for note in episodes.analysis_notes(analyses):
                say(note)
    print_results(
        results if isinstance(found, list) else results[0],
        as_json,
        [{"breakdowns": episodes.breakdowns_as_json(one, kinds)} for one in analyses if kinds and as_json],
        episodes.format_breakdowns(analyses, kinds) if kinds and not as_json else "",
    )


def _export_path(flag: str, given: Path | None) -> Path | None:
    """Checks an export's path before the work starts. No file of a run has either suffix, so none can be replaced."""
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


@config_flags("release", "scene_dataset_config")
def compare(
    folders: Annotated[
        list[Path],
        Argument(
            metavar="DIR...",
            help="Runs, folders of runs, or the release's output. The baseline is the first run, in a sweep too.",
        ),
    ],
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Compare only this column, for a narrower interval, or all; may be repeated."),
    ] = None,
    paper: Annotated[
        bool, Option("--paper", help="Print only the tables of scores, such as the paper's Table 2. One run is enough.")
    ] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX, not Markdown.")] = False,
    figures: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also draw success by cost, difficulty and category, and the root causes."),
    ] = None,
    all_pairs: Annotated[
        bool, Option("--all-pairs", help="Compare each with every other, not only the first.")
    ] = False,
    all_episodes: Annotated[bool, Option("--all-episodes", help="List every episode that was won or lost.")] = False,
    all_steps: Annotated[bool, Option("--all-steps", help="List every episode that diverged.")] = False,
    report: Annotated[
        Path | None, Option(metavar="DIR", help="The report that episodes link to.  [default: where `report` writes]")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """The paper's table with intervals, and paired differences. Runs that differ only in their seed are pooled."""
    from clawfleet.analysis.arms import load_arms
    from clawfleet.analysis.comparison import Comparison
    from clawfleet.analysis.comparison_tables import ComparisonTables
    from clawfleet.analysis.figures import ComparisonFigures, check_figures
    from clawfleet.analysis.report.links import report_links
    from clawfleet.analysis.results import TASK_ANALYSES

    if latex and as_json:
        raise InputError("--latex and --json: choose one")
    if figures:
        check_figures(user_path(figures))
    arms = load_arms(folders)
    first = arms[0].runs[0].result
    links = report_links(folders, arms, report) if first.task in TASK_ANALYSES else None  # other tasks have no report
    comparison = Comparison(arms, metric or (), all_pairs, links)
    if sum(len(arm.runs) for arm in arms) == 1 and not (paper or figures):
        raise InputError(f"run {first.output}: there is nothing to compare it with; name a second run, or add --paper")
    if figures:
        drawing = ComparisonFigures(comparison, flags["release"], flags["scene_dataset_config"])
        comparison.data["figures"] = [*map(str, drawing.write(user_path(figures)))]
        for line in *drawing.notes, *comparison.data["figures"]:
            say(line)
    tables = ComparisonTables(comparison, paper, all_steps, all_episodes)
    print(json.dumps(comparison.data, indent=2) if as_json else tables.as_latex() if latex else tables.as_markdown())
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
    """Writes the report of these runs, and returns its index page."""
    from clawfleet.analysis.report.links import default_report_folder
    from clawfleet.analysis.report.writer import check_output, write_report_folder
    from clawfleet.analysis.results import TASK_ANALYSES, first_task

    output = user_path(output or default_report_folder(folders))
    check_output(output)
    site = TASK_ANALYSES[first_task(folders[0])].report(folders, release, dataset)
    with ProgressMeter("episodes", "report") as meter:
        return write_report_folder(site, output, steps=steps, workers=usable_cpus(), progress=meter).resolve()
