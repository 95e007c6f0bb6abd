"""Every check of what a run needs, the slow ones too. One that fails does not keep the others from being made."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from clawfleet.analysis.markup import printable
from clawfleet.engine.agent.actions import walk
from clawfleet.engine.motion import frames
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.ports import ChunkRequest, EpisodeError, FleetError
from clawfleet.errors import InputError
from clawfleet.runs.cell import Cell
from clawfleet.runs.config import RunConfig
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.model_checks import Outcome, Status, model_checks
from clawfleet.runs.plan import Plan
from clawfleet.runs.resuming import manifest_for
from clawfleet.runs.trial import try_world
from clawfleet.runs.warnings import disk_bytes


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str


Checks = dict[str, Callable[[Plan], Outcome]]


def examine(config: RunConfig) -> Iterator[Finding]:
    plan = Plan(config)
    return _findings(plan, _fleet_checks(plan) | _agent_checks(plan) | {"disk": _disk, "output": _output})


def examine_sweep(cells: Sequence[Cell]) -> Iterator[Finding]:
    """What the cells share is checked once, and each model with each setting once, whatever the seeds."""
    yield from _findings(cells[0].plan, _fleet_checks(cells[0].plan))
    for plan, _, label in cells:
        checks = _agent_checks(plan) if plan.config.seed == cells[0].plan.config.seed else {}
        for finding in _findings(plan, checks | {"output": _output}):
            yield replace(finding, detail=f"{label}: {finding.detail}")
    yield from _findings(cells[0].plan, {"disk": partial(_disk, runs=len(cells))})


def _fleet_checks(plan: Plan) -> Checks:
    if plan.task != Plan.task:  # it has no motion model or world to try
        return {}
    checks: Checks = {"episodes": _episodes, "devices": _devices}
    if not plan.generated:
        checks |= {"habitat": _habitat, "scenes": _scenes}
    try:
        gpus = () if plan.generated else plan.gpus
        checks |= {f"frame, GPU {gpu}": partial(_frame, place) for place, gpu in enumerate(gpus)}
        checks |= {} if gpus else {"frame": partial(_frame, 0)}
    except InputError:
        pass  # `devices` reports it
    return checks | {"weights": _weights}


def _agent_checks(plan: Plan) -> Checks:
    checks: Checks = {"prompts": _prompts} if plan.config.agent == "planner" else {}
    try:
        return checks | (model_checks(plan.model) if plan.model else {})
    except InputError as error:
        return checks | {"model": partial(_fail, error)}


def _findings(plan: Plan, checks: Checks) -> Iterator[Finding]:
    causes: dict[str, str] = {}
    for name, check in checks.items():
        status: Status
        try:
            status, detail = check(plan)
        except (InputError, FleetError, EpisodeError) as error:
            first = causes.setdefault(str(error), name)
            status, detail = (
                ("failed", str(error)) if first == name else ("skipped", f"needs the {first} check to pass")
            )
        yield Finding(name, status, printable(detail))


def _episodes(plan: Plan) -> Outcome:
    source = "the generated split" if plan.generated else f"profile {plan.release.profile_file}"
    return "ok", f"{len(plan.episodes):,} of {source}"


def _devices(plan: Plan) -> Outcome:
    if plan.without_gpu:
        return "warning", "PyTorch sees no GPU, so a run will be slow; if there is one, install a CUDA build of PyTorch"
    return "ok", f"{usable_cpus()} cores, {len(plan.gpus)} GPUs; motion on {plan.device}"


def _habitat(plan: Plan) -> Outcome:
    plan.check_habitat_installed()
    return "ok", "installed; a frame check also tests its patch"


def _scenes(plan: Plan) -> Outcome:
    habitat, _ = plan.habitat, plan.inputs
    assert habitat
    scenes = len({episode.scene_id for episode in plan.episodes})
    return "ok", f"every mesh of the body and of the {scenes} in use from {habitat.dataset}"


def _frame(simulator: int, plan: Plan) -> Outcome:
    from clawfleet.engine.motion.weights import load_weights

    plan.check_habitat_installed()
    episode, _ = plan.episodes[0], plan.scenes
    _, pose = frames.start(load_weights(load_manifest(BUNDLED)).seed, episode.init_offset, episode.init_yaw)
    frame = Path(mkdtemp(prefix="clawfleet-doctor-"), "frame.png")  # kept, for the user to look at
    return "ok", try_world(plan.world_on(simulator), episode, pose, frame)


def _weights(plan: Plan) -> Outcome:
    from clawfleet.engine.generator import Generator

    episode = plan.episodes[0]
    try:
        generator = Generator(plan.motion(threads=1))
        state, _ = generator.begin(episode)
        (chunk,) = generator.generate([ChunkRequest(seed=0, episode_key="", step=0, action=walk(), state=state)])
    except RuntimeError as error:  # such as a full GPU
        return "failed", f"{error}; free {plan.device}, or choose another --device"
    if isinstance(chunk, EpisodeError):
        return "failed", f"{chunk}; check the weights, or try --precision float32"
    return "ok", f"{plan.weights.name} has its hashes, and made a chunk on {plan.device}"


def _prompts(plan: Plan) -> Outcome:
    plan.check_wording()
    if plan.prompts and (drift := plan.prompts.drift()):
        return "warning", f"{', '.join(drift)}: not the paper's wording; check out commit 13a8b6d of the release"
    return "ok", "your templates" if plan.templates else "the paper's" if plan.prompts else "built in"


def _fail(error: InputError, plan: Plan) -> Outcome:
    raise error


def _disk(plan: Plan, runs: int = 1) -> Outcome:
    needed, free = disk_bytes(plan, plan.episodes * runs)
    sizes = f"up to {max(needed / 1e9, 0.01):.2f} GB needed, {free / 1e9:.1f} GB free"
    return ("ok", sizes) if needed <= free else ("failed", f"{sizes}; make room, or choose another --output")


def _output(plan: Plan) -> Outcome:
    differences = manifest_for(plan).differences
    if differences:
        return "ok", f"{plan.output}; not comparable with the paper: {', '.join(differences)}"
    return "ok", f"{plan.output}; comparable with the paper"
