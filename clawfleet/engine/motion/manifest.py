"""The weight manifest, which lists a motion model's files, architecture and skills. It does not import torch.

The field names of `Architecture` and `Skill` are part of the weights' digest, which stored runs record.
"""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from stat import S_ISREG

from clawfleet.engine.motion.skills import (
    DEFAULT_N_FREQS,
    NETWORKS,
    Declaration,
    check_skill_name,
    parse_declaration,
    skill_name_key,
)
from clawfleet.errors import InputError
from clawfleet.utils.validation import JsonFields

BUNDLED = Path(__file__).parent / "bundled" / "manifest.json"
SCHEMA = "humanclaw_weight_manifest_v2"
COLUMNS, HISTORY, FUTURE = 219, 5, 15  # numbers in a frame, frames of history, frames in a chunk
FIXED_ARCHITECTURE = {"x_dim": COLUMNS, "n_history": HISTORY, "n_future": FUTURE, "use_qk_norm": False}
MAX_STEPS = 1000  # the number of rows in the network's table of time embeddings
MAX_SKILLS = 64


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The network's shape. The defaults are the paper's."""

    hidden_dim: int = 512
    num_layers: int = 10
    num_heads: int = 8
    mlp_ratio: float = 2.0
    nfe_steps: int = 30  # for skills that give none of their own
    prediction: str = "velocity"  # or "sample": the network gives the clean frames

    @property
    def narrow(self) -> bool:
        """Whether the matrix products are so small that handing them to other threads would be slower."""
        return self.hidden_dim < 128


@dataclass(frozen=True, kw_only=True)
class Skill:
    """One skill's entry in the manifest."""

    path: Path
    sha256: str
    network: str | Declaration  # a key of NETWORKS, or the skill's declaration
    rounded_base: bool  # runs on the base rounded to bfloat16 and back
    nfe_steps: int
    n_freqs: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    path: Path
    name: str
    digest: str  # covers everything that affects the output, but no path
    architecture: Architecture
    base_path: Path
    seed_path: Path
    skills: dict[str, Skill] = field(hash=False)

    def skill(self, name: str) -> Skill:
        if name not in self.skills:
            raise InputError(f"weight manifest {self.path}: skills: no {name!r} among {', '.join(self.skills)}")
        return self.skills[name]

    @property
    def declared(self) -> dict[str, Declaration]:
        """The declarations of the skills beyond the paper's, in the file's order."""
        return {name: skill.network for name, skill in self.skills.items() if isinstance(skill.network, Declaration)}


def load_manifest(
    path: Path, root: Path | None = None, *, seed: Path | None = None, default_seed: Path | None = None
) -> Manifest:
    """Parses a manifest, finds its files (under `root`, if given) and checks their sizes and hashes.

    The starting pose is the first available of: `seed`, the file that the manifest lists, `seed.pt` beside the
    manifest, `default_seed`, and the bundled one.
    """
    path = path.absolute()
    top = JsonFields.read(path, "weight manifest")
    top.choice("schema", [SCHEMA])
    name = top.text("profile")
    base, variants, table = top.section("base"), top.section("base_variants"), top.section("skills")
    architecture = _architecture(base.section("architecture"))
    if not 1 <= len(table.values) <= MAX_SKILLS:
        top.fail("skills", f"expected at least one skill and at most {MAX_SKILLS}, found {len(table.values)}")
    root = _find_root(path, name, base.text("path")) if root is None else root.absolute()

    files, skills = [_WeightFile.parse(base, root)], {}
    for skill in table.values:
        entry = table.section(skill)
        variant = variants.section(entry.choice("base_variant", variants.values))
        files.append(_WeightFile.parse(entry, root))
        skills[skill] = Skill(
            path=files[-1].path,
            sha256=files[-1].sha256,
            network=_network(table, skill),
            rounded_base=variant.choice("transform", ["identity", "bf16_roundtrip"]) == "bf16_roundtrip",
            nfe_steps=entry.count("nfe_steps", MAX_STEPS, default=architecture.nfe_steps),
            n_freqs=entry.count("n_freqs", 64, default=DEFAULT_N_FREQS),
        )
    if seed:
        seed_path = seed
    elif "seed" in top.values:
        files.append(_WeightFile.parse(top.section("seed"), root))
        seed_path = files[-1].path
    else:
        beside = path.with_name("seed.pt")
        seed_path = beside if beside.exists() else default_seed or BUNDLED.with_name("seed.pt")
    with ThreadPoolExecutor() as pool:  # hashing releases the GIL
        list(pool.map(_WeightFile.verify, files))

    described = {skill: asdict(entry) | {"path": None} for skill, entry in skills.items()}
    identity = [files[0].sha256, size_and_sha256(seed_path)[1], asdict(architecture), described]
    return Manifest(
        path=path,
        name=name,
        digest=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest(),
        architecture=architecture,
        base_path=files[0].path,
        seed_path=seed_path,
        skills=skills,
    )


def size_and_sha256(path: Path) -> tuple[int, str]:
    """A weight file's size and SHA-256."""
    digest = hashlib.sha256()
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise InputError(f"weight file {path}: not a regular file")
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise InputError(f"weight file {path}: {error.strerror}") from None
    return status.st_size, digest.hexdigest()


def _find_root(manifest: Path, profile: str, base: str) -> Path:
    folder = manifest.parent
    roots = [folder, folder / "weights"]
    if folder.parts[-2:] == ("resources", "weights"):
        roots.append(folder.parents[1] / "weights" / profile)
    for root in roots:
        if os.path.exists(root / base):  # noqa: PTH110 (Path.exists raises for an overlong name)
            return root
    raise InputError(f"weight manifest {manifest}: base.path: no {base} in {' or '.join(map(str, roots))}")


def _network(table: JsonFields, skill: str) -> str | Declaration:
    entry = table.section(skill)
    if "declaration" not in entry.values:
        return entry.choice("network", NETWORKS)
    if "network" in entry.values:
        entry.fail("declaration", "takes the place of network; give only one of them")
    try:
        check_skill_name(skill)
    except InputError as error:
        entry.fail("declaration", str(error))
    if similar := [
        other for other in table.values if other != skill and skill_name_key(other) == skill_name_key(skill)
    ]:
        table.fail(skill, f"a model's reply could not tell this name from {similar[0]!r}")
    return parse_declaration(entry.section("declaration"))


def _architecture(fields: JsonFields) -> Architecture:
    for key, value in FIXED_ARCHITECTURE.items():
        fields.choice(key, [value])
    width, heads = fields.count("hidden_dim", 1 << 14), fields.count("num_heads", 1 << 14)
    if width % heads or width % 2:
        fields.fail("hidden_dim", f"expected an even multiple of num_heads ({heads}), found {width}")
    return Architecture(
        hidden_dim=width,
        num_layers=fields.count("num_layers", 256),
        num_heads=heads,
        mlp_ratio=fields.number("mlp_ratio", 0.5, 64),
        nfe_steps=fields.count("nfe_steps", MAX_STEPS),
        prediction=fields.choice("prediction", ["velocity", "sample"], default="velocity"),
    )


@dataclass(frozen=True)
class _WeightFile:
    path: Path
    size: int
    sha256: str

    @classmethod
    def parse(cls, fields: JsonFields, root: Path) -> "_WeightFile":
        sha256 = fields.get("sha256", "64 hex digits", lambda v: type(v) is str and re.fullmatch("[0-9a-fA-F]{64}", v))
        return cls(root / fields.text("path"), fields.count("size_bytes", 1 << 50), sha256.lower())

    def verify(self) -> None:
        size, sha256 = size_and_sha256(self.path)
        if size != self.size:
            raise InputError(f"weight file {self.path}: has {size} bytes, but the manifest's size_bytes is {self.size}")
        if sha256 != self.sha256:
            raise InputError(f"weight file {self.path}: has SHA-256 {sha256}, but the manifest's is {self.sha256}")
