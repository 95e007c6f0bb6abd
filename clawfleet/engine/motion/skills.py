"""The motion model's skills: the paper's eight, declarations of further ones, and the encoding of their conditions.

A condition holds the numbers of a skill call, such as a turn's angle. This module imports neither torch nor numpy.
"""

import math
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

from clawfleet.errors import InputError
from clawfleet.utils.validation import JsonFields

Condition = float | Sequence[float] | None
Encoder = Literal["mlp", "fourier", "token"]
MEASURES = ("ahead", "left", "up", "turn", "pelvis_height")
MAX_PARAMETERS, MAX_PROMPT, MAX_NAME = 8, 1000, 32
MAX_VALUE, MIN_RANGE = 10_000, 0.001
DEFAULT_N_FREQS = 6  # octaves of a Fourier encoder, unless the manifest gives n_freqs

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_NAME_RULE = f"at most {MAX_NAME} lower-case letters, digits and single underscores, starting with a letter"
_JOINERS = "\u200c\u200d"  # invisible, but part of Persian spelling and of emoji
# The paper's eight skills, and the other names that prompts and models use for them. A declared skill may use none.
_RESERVED_NAMES = {
    "walk_forward": ("walk",),
    "stand": ("stop", "stop_stand"),
    "turn": ("turn_left", "turn_right"),
    "step_climb_up": ("climb", "climb_up", "climb_upstairs"),
    "sit": ("sit_down",),
    "step_back": ("back",),
    "side_walk": ("side_step",),
    "step_climb_down": ("climb_down", "climb_downstairs", "walk_downstairs", "downstairs"),
}


@dataclass(frozen=True)
class Parameter:
    """One number of a declared skill's condition."""

    name: str
    min: float
    max: float
    default: float
    measure: str | None = None  # one of MEASURES: the quantity that `bench skills` compares it with

    def scaled(self, value: float) -> float:
        """Maps `value` from [min, max] to [-1, 1], the range that the encoder takes."""
        return 2 * (value - self.min) / (self.max - self.min) - 1


@dataclass(frozen=True)
class Declaration:
    """A user's definition of a skill beyond the paper's eight."""

    encoder: Encoder
    parameters: tuple[Parameter, ...]
    prompt: str  # the skill's description in the planner's prompt, on one line

    def as_json(self) -> dict[str, Any]:
        parameters = [{key: v for key, v in asdict(each).items() if v is not None} for each in self.parameters]
        return {"encoder": self.encoder, "parameters": parameters, "prompt": self.prompt}


def read_declaration(path: Path) -> Declaration:
    return parse_declaration(JsonFields.read(path, "skill declaration"))


def parse_declaration(fields: JsonFields) -> Declaration:
    fields.only(["encoder", "parameters", "prompt"])
    parameters = tuple(map(_parameter, fields.sections("parameters", MAX_PARAMETERS)))
    names = [parameter.name for parameter in parameters]
    for index, name in enumerate(names):
        if name in names[:index]:
            fields.fail(f"parameters[{index}].name", f"{name!r} is given twice")
    encoder = fields.choice("encoder", get_args(Encoder), default="mlp" if parameters else "token")
    if encoder == "token" and parameters:
        fields.fail("encoder", '"token" takes no parameters; use "mlp" or "fourier"')
    if encoder != "token" and not parameters:
        fields.fail("encoder", f'"{encoder}" needs parameters; use "token" for a skill with none')
    return Declaration(encoder, parameters, _prompt(fields))


def check_skill_name(name: str) -> None:
    """Raises InputError unless a declared skill may have this name, which also names its file and its action."""
    if not _is_name(name):
        raise InputError(f"skill name {reprlib.repr(name)}: expected {_NAME_RULE}, such as look_up")
    for skill, others in _RESERVED_NAMES.items():
        if skill_name_key(name) in map(skill_name_key, (skill, *others)):
            raise InputError(f"skill name {name!r}: taken by the paper's skill {skill} or its action; choose another")


def skill_name_key(name: str) -> str:
    """The name's lower-case letters and digits, for matching however a model spaces or capitalises it."""
    return re.sub("[^a-z0-9]", "", name.lower())


def _parameter(fields: JsonFields) -> Parameter:
    fields.only(["name", "min", "max", "default", "measure"])
    name = fields.get("name", _NAME_RULE, _is_name)
    low, high = (fields.number(key, -MAX_VALUE, MAX_VALUE) for key in ("min", "max"))
    if round(high - low, 9) < MIN_RANGE:
        fields.fail("max", f"expected at least {MIN_RANGE} more than min ({low:g}), found {high:g}")
    middle = round((low + high) / 2, 9)
    default = middle if fields.values.get("default") is None else fields.number("default", low, high)
    measure = None if fields.values.get("measure") is None else fields.choice("measure", MEASURES)
    return Parameter(name, low, high, default, measure)


def _is_name(value: Any) -> bool:
    return type(value) is str and len(value) <= MAX_NAME and bool(_NAME.fullmatch(value))


def _prompt(fields: JsonFields) -> str:
    """Reads the prompt as one line in Unicode's NFC form, so that it does not depend on the user's editor."""
    expected = f"printable text of 1 to {MAX_PROMPT} characters"
    text = fields.get("prompt", expected, lambda v: type(v) is str and len(v) <= MAX_PROMPT and v.strip())
    line = unicodedata.normalize("NFC", " ".join(text.split()))
    for character in line:
        if not character.isprintable() and character not in _JOINERS:
            fields.fail("prompt", f"expected {expected}, found the character U+{ord(character):04X}")
    return line


@dataclass(frozen=True)
class Conditioning:
    """How a skill's condition is turned into features, and which encoder takes them."""

    key: str  # the encoder's name in the skill's state dict
    encoder: Encoder
    lengths: tuple[int, ...]  # how many numbers a condition may have
    features: Callable[..., list[float]]
    n_fourier: int = 0  # how many of the last features are encoded as sines and cosines

    @property
    def width(self) -> int:
        return len(self.features(*[0.0] * self.lengths[0]))


def _heading(x: float, z: float) -> list[float]:
    distance = max(math.hypot(x, z), 1e-8)
    squash = -2 * math.expm1(-distance) / distance
    return [squash * x, squash * z, math.atan2(x, z) / math.pi, distance / 0.5]


def _walk(x: float, z: float, yaw: float = 0.0) -> list[float]:
    return [*_heading(x, z), yaw / 90, x, z, yaw / 90]


def _step_back(x: float, z: float | None = None) -> list[float]:
    if z is None:
        x, z = 0.0, -x
    return [*_heading(x, z), x, z]


_STAIRS = Conditioning("hd_encoder", "mlp", (2,), lambda height, depth: [4 * height - 1, (depth - 0.5) / 0.3])

NETWORKS = {
    "WalkForwardCtrlDiTFourierXZYaw": Conditioning("cond_encoder", "fourier", (2, 3), _walk, n_fourier=3),
    "SideWalkCtrlDiTFourier": Conditioning("x_encoder", "fourier", (1,), lambda x: [x / 0.5, x], n_fourier=1),
    "WalkForwardCtrlDiTFourier": Conditioning("xz_encoder", "fourier", (1, 2), _step_back, n_fourier=2),
    "TurnCtrlDiT": Conditioning("yaw_encoder", "mlp", (1,), lambda yaw: [yaw / 75]),
    "StepClimbUpCtrlDiT": _STAIRS,
    "StepClimbDownCtrlDiT": _STAIRS,
    "SitCtrlDiT": Conditioning("h_encoder", "mlp", (1,), lambda height: [(height - 0.45) / 0.4]),
    "NonCondCtrlDiT": Conditioning("cond_token", "token", (0,), list),
}

# The paper's skills: name -> (network, base variant). Solvers read the manifest's table, not this one.
PAPER_SKILLS = {
    "walk_forward": ("WalkForwardCtrlDiTFourierXZYaw", "bf16_roundtrip"),
    "side_walk": ("SideWalkCtrlDiTFourier", "fp32"),
    "step_back": ("WalkForwardCtrlDiTFourier", "fp32"),
    "turn": ("TurnCtrlDiT", "bf16_roundtrip"),
    "step_climb_up": ("StepClimbUpCtrlDiT", "fp32"),
    "step_climb_down": ("StepClimbDownCtrlDiT", "fp32"),
    "stand": ("NonCondCtrlDiT", "bf16_roundtrip"),
    "sit": ("SitCtrlDiT", "bf16_roundtrip"),
}


def conditioning_of(network: str | Declaration) -> Conditioning:
    """The conditioning for a manifest's `network` name, or for a declaration."""
    if isinstance(network, str):
        return NETWORKS[network]
    count, fourier = len(network.parameters), network.encoder == "fourier"

    def features(*values: float) -> list[float]:
        scaled = [parameter.scaled(value) for parameter, value in zip(network.parameters, values, strict=True)]
        return scaled * 2 if fourier else scaled  # sines and cosines alone cannot tell -1 from 1

    key = "cond_token" if network.encoder == "token" else "cond_encoder"
    return Conditioning(key, network.encoder, (count,), features, n_fourier=count if fourier else 0)


def encoder_input(network: str | Declaration, condition: Condition) -> list[float]:
    """The `conditioning_of(network).width` numbers that the encoder takes. Lengths are metres, angles degrees."""
    conditioning = conditioning_of(network)
    given = [] if condition is None else list(condition) if isinstance(condition, Iterable) else [condition]
    values = [float(value) for value in given if isinstance(value, Real)]
    if len(values) != len(given) or len(values) not in conditioning.lengths:
        expected = " or ".join(map(str, conditioning.lengths))
        owner = network if isinstance(network, str) else "a declared skill"
        raise InputError(f"motion call: the condition of {owner} takes {expected} numbers, found {given!r}")
    return conditioning.features(*values)
