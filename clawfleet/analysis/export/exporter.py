"""Finds the runs to export, streams their rows into one file, and counts what was written and what was left out."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from clawfleet.analysis.base import Json, RunResult, recorded_verdict
from clawfleet.analysis.episodes import CELL_CHARS, write_csv_rows
from clawfleet.analysis.export.rows import EPISODE_ROW_COLUMNS, STEP_COLUMNS, episode_rows, step_rows, typed
from clawfleet.analysis.export.runs import ColumnTypes, JournaledRun, read_finished, run_columns
from clawfleet.analysis.export.sft import SFT_COLUMNS, SftEpisode, SftJob, is_test_split, prompt_format, sft_episode
from clawfleet.analysis.replay import WorldLoader
from clawfleet.analysis.results import TASK_ANALYSES, load_all, scan_folder
from clawfleet.analysis.video.batch import video_pool
from clawfleet.engine.store.manifest import MANIFEST_FILE, Settings, read_manifest
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file, make_folder
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.pool import WorkerDied
from clawfleet.utils.validation import user_path
from clawfleet.version import __version__

SUFFIXES = {"steps": (".parquet", ".csv"), "episodes": (".parquet", ".csv"), "sft": (".parquet",)}  # by format
_EPISODES_PER_WORKER = 8  # a worker takes seconds to start, so a small export uses fewer
_HABITAT_WORKERS = 2  # each loads whole scenes


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Each field is the `clawfleet export` flag of the same name."""

    runs: Sequence[Path]
    format: str
    output: Path
    successful: bool = False
    bare: bool = False
    concurrency: int | None = None
    gpus: Sequence[int] = ()
    release: Path | None = None
    scene_dataset_config: Path | None = None


@dataclass(kw_only=True)
class ExportSummary:
    """The field names are the keys of `--json`."""

    output: str
    format: str
    rows: int = 0
    episodes: int = 0  # that have a row
    unfinished: int = 0  # episodes that the runs have not finished, which have no rows
    left_out: dict[str, str] = field(default_factory=dict)  # finished episodes that could not be exported: the cause
    test_splits: list[str] = field(default_factory=list)  # of an sft export
    notes: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return not (self.unfinished or self.left_out)


class Exporter:
    """One export. `progress` is called with the number of episodes read, and the total."""

    def __init__(self, config: ExportConfig, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        self._config, self._progress = config, progress
        self._path = _checked_output(config)
        self._folders = find_runs(config.runs)
        self.summary = ExportSummary(output=str(config.output), format=config.format)

    def write(self) -> ExportSummary:
        """The file appears whole or not at all. An export with no row is an `InputError`."""
        write = {"steps": self._write_steps, "episodes": self._write_episodes, "sft": self._write_sft}
        make_folder(self._path.parent, "--output")
        with atomic_file(self._path) as draft:
            write[self._config.format](draft)
            if not self.summary.rows:
                raise InputError(f"nothing to export: {self._why_empty()}")
        self.summary.notes += _notes_on_shared_labels(self._folders)
        return self.summary

    def _write_steps(self, draft: Path) -> None:
        runs = self._journaled_runs()
        planned = [(run, episode) for run in runs for episode in run.episodes]

        def rows() -> Iterator[Json]:
            for done, (run, episode) in enumerate(planned, 1):
                try:
                    log = read_finished(run.output, episode)
                except InputError as error:
                    self.summary.left_out[str(run.output / episode.key)] = str(error)
                    continue
                self.summary.unfinished += log is None
                found = list(step_rows(run, log)) if log else []
                yield from self._counted(found if found and self._is_wanted(found[0]) else [])
                self._progress(done, len(planned))

        self._write_table(draft, STEP_COLUMNS, rows())

    def _write_episodes(self, draft: Path) -> None:
        tasks = {_task_of(folder): folder for folder in self._folders}
        if len(tasks) > 1:
            raise InputError(
                f"runs {' and '.join(map(str, tasks.values()))}: are of different tasks; export each alone"
            )
        rows: Iterable[Json] = chain.from_iterable(map(self._episode_rows, self._folders))
        if "humanclaw" in tasks:
            return self._write_table(draft, EPISODE_ROW_COLUMNS, rows)
        if self._config.successful:
            raise InputError("--successful: is for HumanCLAW runs; filter the exported rows instead")
        columns = _inferred_columns(rows := list(rows))
        self._write_table(draft, columns, ({n: typed(row.get(n), kind) for n, kind in columns.items()} for row in rows))

    def _episode_rows(self, folder: Path) -> Iterator[Json]:
        found = load_all(folder)
        result: RunResult = found[-1] if isinstance(found, list) else found  # the release's output comes last
        config, summary = self._config, self.summary
        if not (result.from_release or read_manifest(folder).settings.metrics):
            raise InputError(f"run {folder}: had metrics off, so its episodes have no scores; export its steps")
        rows, notes = episode_rows(result, TASK_ANALYSES[result.task], config.release, config.scene_dataset_config)
        summary.unfinished += 0 if recorded_verdict(result) else len(result.unfinished)
        summary.notes += [f"{folder}: {note}" for note in notes]
        for row in filter(self._is_wanted, rows):
            yield from self._counted([row])

    def _write_sft(self, draft: Path) -> None:
        from clawfleet.analysis.export import parquet

        config, summary, runs = self._config, self.summary, self._journaled_runs()
        settings = [run.manifest.settings for run in runs]
        summary.test_splits = sorted({each.split for each in settings if is_test_split(each)})
        with_tools = any(prompt_format(each, config.bare) == "tools" for each in settings)
        schema = parquet.sft_schema(
            SFT_COLUMNS, with_tools, {"version": __version__, "test_splits": summary.test_splits}
        )
        with closing(self._sft_rows(runs)) as rows:
            parquet.write_parquet(draft, schema, map(parquet.with_json_messages, rows) if with_tools else rows)

    def _sft_rows(self, runs: Sequence[JournaledRun]) -> Generator[Json, None, None]:
        config, summary, total = self._config, self.summary, sum(len(run.episodes) for run in runs)
        job_for = partial(SftJob, bare=config.bare, successful=config.successful)
        jobs = (
            job_for(output=run.output, settings=run.manifest.settings, columns=run.columns, episode=episode)
            for run in runs
            for episode in _grouped_by_scene(run)
        )
        most = usable_cpus() if all(run.manifest.settings.generated for run in runs) else _HABITAT_WORKERS
        workers = config.concurrency or max(1, min(most, total // _EPISODES_PER_WORKER))
        unverified = simulated = 0
        with closing(self._run_jobs(jobs, workers)) as results:
            for done, (job, result) in enumerate(results, 1):
                summary.unfinished += not result.finished
                if result.problem:
                    summary.left_out[str(job.output / job.episode.key)] = result.problem
                unverified += any(not row["images_verified"] for row in result.rows)
                simulated += any(row["simulated"] for row in result.rows)
                yield from self._counted(result.rows)
                self._progress(done, total)
        if unverified:
            summary.notes.append(
                f"Episodes whose journals are older than image digests: {unverified:,}. Their images were checked only "
                "against the recorded poses and any thumbnails, and their rows have images_verified false."
            )
        if simulated:
            summary.notes.append(f"Episodes whose replies came from the simulated provider: {simulated:,}.")

    def _run_jobs(self, jobs: Iterable[SftJob], workers: int) -> Generator[tuple[SftJob, SftEpisode], None, None]:
        """Yields results in order. Only a few jobs run ahead of the writer, so few episodes are in memory at once."""
        config = self._config
        loader = WorldLoader(config.release, config.scene_dataset_config)
        if workers == 1 and not config.gpus:
            with closing(loader):
                yield from ((job, sft_episode(loader, job)) for job in jobs)
            return
        started: deque[tuple[SftJob, Future[SftEpisode]]] = deque()
        with video_pool(loader, workers, config.gpus) as pool:
            for job in jobs:
                started.append((job, pool.submit(sft_episode, job)))
                if len(started) > 2 * workers:
                    yield _awaited(*started.popleft())
            while started:
                yield _awaited(*started.popleft())

    def _journaled_runs(self) -> list[JournaledRun]:
        runs = [JournaledRun.open(folder) for folder in self._folders]
        for run in runs:
            if self._config.successful and not run.manifest.settings.metrics:
                raise InputError(f"--successful: run {run.output} had metrics off, so its successes are not known")
        return runs

    def _is_wanted(self, row: Json) -> bool:
        return not self._config.successful or row["success"]

    def _counted(self, episode: list[Json]) -> list[Json]:
        """Counts the rows of one episode."""
        self.summary.rows += len(episode)
        self.summary.episodes += bool(episode)
        return episode

    def _write_table(self, draft: Path, columns: ColumnTypes, rows: Iterable[Json]) -> None:
        if self._path.suffix.lower() == ".csv":
            if cut := write_csv_rows(draft, list(columns), rows):
                counts = ", ".join(f"{count:,} in {column}" for column, count in cut.items())
                self.summary.notes.append(
                    f"Texts that were cut at {CELL_CHARS:,} characters to fit a spreadsheet's cell: {counts}. "
                    "Export to a .parquet file to keep them whole."
                )
            return
        from clawfleet.analysis.export import parquet

        parquet.write_parquet(draft, parquet.table_schema(columns), rows)

    def _why_empty(self) -> str:
        if self.summary.left_out:
            return "episode {}: {}".format(*next(iter(self.summary.left_out.items())))
        if self._config.successful:
            return "no finished episode succeeded"
        return "no episode is finished" if self.summary.unfinished else "no step has a usable reply"


def find_runs(given: Sequence[Path]) -> list[Path]:
    """The runs in these folders, each once. The release's output counts as one run."""
    found: dict[Path, Path] = {}
    for folder in map(user_path, given):
        runs = [folder]
        if not os.path.lexists(folder / MANIFEST_FILE):
            tree = scan_folder(folder)
            if not (tree.runs or tree.scored):
                load_all(folder)  # raises, and says what the folder lacks
            runs = tree.runs + runs * bool(tree.scored)
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _checked_output(config: ExportConfig) -> Path:
    """No file of a run has an export's suffix, so none can be replaced."""
    if config.format not in SUFFIXES:
        raise InputError(f"--format: expected steps, episodes or sft, found {config.format!r}")
    if config.format != "sft" and (config.bare or config.concurrency or config.gpus):
        flag = "--bare" if config.bare else "--concurrency" if config.concurrency else "--gpus"
        raise InputError(f"{flag}: is for --format sft")
    path, suffixes = Path(os.path.realpath(user_path(config.output))), SUFFIXES[config.format]
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--output {config.output}: expected the name of a {' or '.join(suffixes)} file")
    if path.exists() and not path.is_file():
        raise InputError(f"--output {config.output}: it exists, and is not a file")
    if path.suffix.lower() == ".parquet" and not find_spec("pyarrow"):
        raise InputError(f"--output {config.output}: Parquet needs pyarrow; run: pip install 'pyarrow>=19'")
    return path


def _notes_on_shared_labels(folders: Iterable[Path]) -> Iterator[str]:
    """Runs that differ only in something that has no column, such as reasoning effort, are easily pooled by mistake."""
    first: dict[tuple[object, ...], tuple[Path, Settings]] = {}
    for folder in (each for each in folders if os.path.lexists(each / MANIFEST_FILE)):
        settings = read_manifest(folder).settings
        labels = tuple(value for name, value in run_columns(folder, settings).items() if name != "run")
        other, its_settings = first.setdefault(labels, (folder, settings))
        if differing := [name for name, value in settings if value != getattr(its_settings, name)]:
            yield (
                f"Runs {other} and {folder} have the same model, setting and seed in the file, but their run.json "
                f"files differ in {', '.join(f'settings.{name}' for name in differing)}. Group by the column run."
            )


def _task_of(folder: Path) -> str:
    return read_manifest(folder).settings.task if os.path.lexists(folder / MANIFEST_FILE) else "humanclaw"


def _inferred_columns(rows: Sequence[Json]) -> ColumnTypes:
    """For a task whose columns are not known beforehand. A column of mixed types holds text."""
    kinds: dict[str, set[type]] = {}
    for row in rows:
        for name, value in row.items():
            kinds.setdefault(name, set()).update([] if value is None else [type(value)])
    widening: dict[type, set[type]] = {bool: {bool}, int: {int}, float: {int, float}}
    return {
        name: next((kind for kind, holds in widening.items() if found and found <= holds), str)
        for name, found in kinds.items()
    }


def _grouped_by_scene(run: JournaledRun) -> list[Episode]:
    """Habitat takes seconds to load a scene, so its episodes are sorted by scene. Houses keep the run's order."""
    return run.episodes if run.manifest.settings.generated else sorted(run.episodes, key=lambda each: each.scene_id)


def _awaited(job: SftJob, future: Future[SftEpisode]) -> tuple[SftJob, SftEpisode]:
    try:
        return job, future.result()
    except WorkerDied as error:
        return job, SftEpisode([], f"the renderer's process ended with status {error.status}")
