"""Training configs: the two built-in ones (`paper` and `small`), and users' files of changes to either."""

import math
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, ValidationError

from clawfleet.engine.motion.manifest import COLUMNS, MAX_STEPS
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import StrictModel, describe_error, validated
from clawfleet.utils.validation import read_toml, user_path

CONFIGS = {name: Path(__file__).parent / "configs" / f"{name}.toml" for name in ("paper", "small")}
_MAX_TRAINING_STEPS = 100_000_000

F = TypeVar("F", bound=StrictModel)


class ArchitectureConfig(StrictModel):
    """A manifest's `architecture`."""

    hidden_dim: int = Field(ge=2, le=4096)
    num_layers: int = Field(ge=1, le=64)
    num_heads: int = Field(ge=1)
    mlp_ratio: float = Field(ge=0.5, le=16)
    nfe_steps: int = Field(ge=1, le=MAX_STEPS)
    prediction: Literal["velocity", "sample"]


class Schedule(StrictModel):
    """The optimisation settings of one network's training. The field names are keys of its checkpoint."""

    batch: int = Field(ge=1, le=1 << 16)  # over all processes
    steps: int | None = Field(None, ge=1, le=_MAX_TRAINING_STEPS)
    epochs: int | None = Field(None, ge=1, le=1_000_000)
    rate: float = Field(gt=0)
    muon_rate: float = Field(0.0, ge=0)  # above 0, Muon optimises the blocks' matrices
    weight_decay: float = Field(0.01, ge=0)
    warmup: int = Field(0, ge=0)
    decay: float = Field(0.0, ge=0)  # the rates are scaled by the fraction of steps left, to this power
    clip: float = Field(0.0, ge=0)  # the gradient's largest norm; 0 is no limit
    precision: Literal["float32", "bfloat16"] = "float32"
    loss: Literal["mse", "gait"] = "mse"
    history_noise: float = Field(0.0, ge=0)
    last_tau: float = Field(1.0, gt=0, le=1)
    checkpoint_every: int = Field(ge=1)
    seed: int = Field(42, ge=0, lt=1 << 32)

    def length(self, chunks: int) -> int:
        """The number of steps, for a dataset of so many chunks."""
        return self.steps or min(math.ceil((self.epochs or 1) * chunks / self.batch), _MAX_TRAINING_STEPS)


class BaseSchedule(Schedule):
    components: int = Field(0, ge=0, le=COLUMNS)  # above 0, the input is projected on this many principal components


class SkillSchedule(Schedule):
    n_freqs: int = Field(ge=1, le=16)


class TrainingConfig(StrictModel):
    like: Literal["paper", "small"] = "paper"
    model: ArchitectureConfig
    base: BaseSchedule
    skill: SkillSchedule


def read_training_config(config: str) -> TrainingConfig:
    """Reads a built-in config by name, or a TOML file laid over the built-in one that its `like` names."""
    path = CONFIGS.get(config) or user_path(config)
    given = read_toml(path, "training config")
    fields = read_toml(CONFIGS["small" if given.get("like") == "small" else "paper"], "training config")
    for key, changes in given.items():
        both = isinstance(changes, dict) and key in fields
        if both and changes.keys() >= {"steps", "epochs"}:
            raise InputError(f"training config {path}: {key}: give steps or epochs, not both")
        fields[key] = _overlaid(fields[key], changes) if both else changes
    parsed = validated(TrainingConfig, fields, f"training config {path}")
    if parsed.model.hidden_dim % math.lcm(2, parsed.model.num_heads):
        cause = f"expected an even multiple of num_heads ({parsed.model.num_heads}), found {parsed.model.hidden_dim}"
        raise InputError(f"training config {path}: model.hidden_dim: {cause}")
    if parsed.base.components and parsed.model.prediction != "sample":
        raise InputError(f'training config {path}: base.components: needs prediction = "sample"; otherwise set it to 0')
    return parsed


def with_flags(schedule: F, **flags: Any) -> F:
    """Overrides fields with command-line flags. Flags that are None change nothing."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return schedule.model_validate(_overlaid(schedule.model_dump(), given))
    except ValidationError as error:
        raise InputError(f"--{describe_error(error)}") from None


def _overlaid(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies changes to a section. Giving either `steps` or `epochs` clears the other."""
    length = {"steps": None, "epochs": None} if changes.keys() & {"steps", "epochs"} else {}
    return fields | length | changes
