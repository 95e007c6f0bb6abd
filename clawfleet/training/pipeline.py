"""The steps behind `clawfleet train base`, `skill` and `export`: finding the base, setting up a stage, and exporting.

A training run is a folder with at most one base and any number of skills, all trained on the same base.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clawfleet.engine.motion.manifest import Architecture, Manifest, load_manifest
from clawfleet.engine.motion.network import Control, MotionDiT
from clawfleet.engine.motion.skills import PAPER_SKILLS, Declaration, check_skill_name, encoder_input, parse_declaration
from clawfleet.engine.motion.weights import MANIFEST_FILE, check_weights, extend_weights, open_weights, save_weights
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.errors import InputError
from clawfleet.training.checkpoint import BASE, CHECKPOINT, SKILLS, Checkpoint, read_checkpoint, read_skills
from clawfleet.training.config import ArchitectureConfig, BaseSchedule, SkillSchedule
from clawfleet.training.dataset import PARAMETERS, Dataset, new_folder
from clawfleet.training.models import base_digest, base_learner, new_control, skill_learner
from clawfleet.training.trainer import Examples, TrainingStage
from clawfleet.utils.validation import JsonFields, user_path


@dataclass(frozen=True, eq=False)
class FrozenBase:
    """The base that skills are trained on and exported with: the run's own, or that of finished weights."""

    network: MotionDiT
    seed_pose: np.ndarray
    manifest: Manifest | None = None  # None if the run trained the base itself
    source: tuple[str | None, str | None] = None, None  # --weights and --release, with absolute paths
    steps: tuple[int, int] = 0, 0  # taken and planned, if the run trained the base itself


def find_base(run: Path, weights: str | None, release: str | None) -> FrozenBase:
    """Loads the base of `weights`, or the run's own if that is None."""
    if weights is None:
        if not (run / BASE / CHECKPOINT).exists():
            raise InputError(f"training run {run}: holds no base; run `train base` there first, or give --weights")
        stored = read_checkpoint(run / BASE, mapped=True)
        network = MotionDiT(Architecture(**stored.settings["model"]))
        network.load_state_dict(stored.network)
        return FrozenBase(network, stored.extras["seed_pose"].numpy(), steps=(len(stored.losses), stored.steps))
    episodes = "fullval" if release or weights == "release" else "builtin:1"  # decides the seed pose, as for `run`
    config = RunConfig(output=".", agent="random", episodes=episodes, weights=weights, release=release)
    manifest = HumanClawTask(config).named_weights
    opened = open_weights(manifest)
    named = weights if weights in ("builtin", "release") else str(manifest.path)
    source = named, release and str(user_path(release).absolute())
    return FrozenBase(opened.base(rounded=False), opened.seed, manifest, source)


def check_base_may_change(run: Path, steps: int) -> None:
    """Refuses to train a base further if skills were trained on it: that would overwrite its only copy."""
    skills = [folder.name for folder, stored in read_skills(run).items() if stored.extras["source"][0] is None]
    if skills and (run / BASE / CHECKPOINT).exists() and len(read_checkpoint(run / BASE, mapped=True).losses) < steps:
        raise InputError(
            f"training run {run}: more steps of its base would spoil {', '.join(skills)}, trained on it as it is; "
            f"copy {run / BASE} into another --output, and continue there"
        )


def check_one_base(run: Path, base: FrozenBase) -> None:
    """Refuses a base other than that of the run's existing skills, since they are exported together."""
    digest = base_digest(base.network)
    for folder, stored in read_skills(run).items():
        if stored.settings["base"]["digest"] != digest:
            raise InputError(
                f"training run {run}: {folder.name} was trained on another base, and a run's skills share one; "
                "give the same --weights as then, or choose another --output"
            )


def base_stage(run: Path, data: Dataset, model: ArchitectureConfig, schedule: BaseSchedule) -> TrainingStage:
    count, architecture = len(data.chunks), Architecture(**model.model_dump())
    return TrainingStage(
        name=BASE,
        folder=run / BASE,
        schedule=schedule,
        examples=Examples(data.chunks, np.arange(count), np.empty((count, 0), np.float32)),
        make_learner=partial(base_learner, architecture, schedule.components, data.chunks),
        one_thread=architecture.narrow,
        identity={"model": model.model_dump(), "data": {"chunks": data.index.digest}},
        extras={"seed_pose": torch.from_numpy(data.seed_pose())},
    )


def skill_stage(
    run: Path, data: Dataset, base: FrozenBase, name: str, declaration: Declaration | None, schedule: SkillSchedule
) -> TrainingStage:
    network: str | Declaration
    if declaration:
        check_skill_name(name)
        network, parameters = declaration, tuple(parameter.name for parameter in declaration.parameters)
    elif name in PAPER_SKILLS:
        network, parameters = PAPER_SKILLS[name][0], PARAMETERS[name]
    else:
        raise InputError(f"skill {name!r}: not one of {', '.join(PAPER_SKILLS)}; a further skill needs --declaration")
    rows, conditions = data.conditions(name, parameters)
    if declaration:
        _check_ranges(data, name, declaration, conditions)
    inputs = np.array([encoder_input(network, row) for row in conditions], np.float32)
    # Stand supplies the starting pose, since the base's is arbitrary if its data was prepared without lists.
    pose: dict[str, Any] = {"seed_pose": torch.from_numpy(data.seed_pose())} if name == "stand" else {}
    return TrainingStage(
        name=name,
        folder=run / SKILLS / name,
        schedule=schedule,
        examples=Examples(data.chunks, rows, inputs),
        make_learner=partial(skill_learner, base.network, network, schedule.n_freqs),
        one_thread=base.network.architecture.narrow,
        identity={
            "skill": name,
            "base": {"digest": base_digest(base.network)},
            "declaration": declaration and declaration.as_json(),
            "data": {"chunks": data.index.digest, "list": data.list_digest(name, parameters)},
        },
        extras={"source": list(base.source)} | pose,
    )


def _check_ranges(data: Dataset, name: str, declaration: Declaration, conditions: np.ndarray) -> None:
    """Refuses a list with no value in a declared range, which usually means that it is in other units."""
    for parameter, values in zip(declaration.parameters, conditions.T, strict=True):
        if not ((parameter.min <= values) & (values <= parameter.max)).any():
            raise InputError(
                f"training data {data.folder}: {name}: {parameter.name}: the list's values run from {values.min():g} "
                f"to {values.max():g}, and none is in the declared range, {parameter.min:g} to {parameter.max:g}"
            )


def export(run: Path, output: Path, name: str, weights: str | None, release: str | None) -> dict[str, Any]:
    """Writes a run's checkpoints as weight files. If `weights` is None, the base is the one the skills trained on."""
    if not name or not name.isprintable():
        raise InputError(f"--name: expected a line of text, found {name!r}")
    stored = read_skills(run)
    folders = sorted(stored, key=lambda folder: [*PAPER_SKILLS, folder.name].index(folder.name))  # the paper's first
    if not folders:
        raise InputError(f"training run {run}: holds no skill; run `train skill` with it as --output first")
    source = stored[folders[0]].extras["source"]
    base = find_base(run, weights or source[0], release or (None if weights else source[1]))
    digest = base_digest(base.network)
    for folder, checkpoint in stored.items():
        if checkpoint.settings["base"]["digest"] != digest:
            cause = f"was trained on another base than that of {base.manifest.path if base.manifest else run}"
            raise InputError(
                f"checkpoint {folder / CHECKPOINT}: {cause}; train it again, or give its base as --weights"
            )
    controls = {folder.name: _load_control(base, folder, stored[folder]) for folder in folders}
    with new_folder(output, last=MANIFEST_FILE) as draft:
        if base.manifest:
            path = extend_weights(draft, name, base.manifest, controls)
        else:
            poses = (each.extras["seed_pose"].numpy() for each in stored.values() if "seed_pose" in each.extras)
            path = save_weights(draft, name, base.network, controls, next(poses, base.seed_pose))
        check_weights(manifest := load_manifest(path))

    steps = {BASE: base.steps} | {folder.name: (len(each.losses), each.steps) for folder, each in stored.items()}
    warnings = [
        f"{part} has had {done} of its {planned} steps" for part, (done, planned) in steps.items() if done < planned
    ]
    if missing := [skill for skill in PAPER_SKILLS if skill not in manifest.skills and skill != "stand"]:
        warnings.append(f"`clawfleet run` also needs {', '.join(missing)}")
    return {"manifest": str(output / MANIFEST_FILE), "skills": list(manifest.skills), "warnings": warnings}


def _load_control(base: FrozenBase, folder: Path, checkpoint: Checkpoint) -> Control:
    declared = checkpoint.settings["declaration"]
    if not declared and checkpoint.settings["skill"] != folder.name:
        raise InputError(f"checkpoint {folder / CHECKPOINT}: is of {checkpoint.settings['skill']}; name its folder so")
    fields = JsonFields(f"checkpoint {folder / CHECKPOINT}: declaration.", declared)
    network = parse_declaration(fields) if declared else PAPER_SKILLS[folder.name][0]
    control = new_control(base.network.architecture, network, checkpoint.settings["n_freqs"])
    control.load_state_dict(checkpoint.network)
    return control
