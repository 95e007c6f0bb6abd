"""AdamW alone, as in the paper, or with Muon on the blocks' matrices, which suits a short training.

Muon: momentum whose matrix updates are made orthogonal. torch has it only from 2.9, and one matrix at a time.

The processes that train one model together: those that `torchrun` started, or this one alone.

Each step's batch and noise. They follow from the seed and the step's number alone, so no state needs saving.

The flow-matching objective: the path from noise to a chunk, and the losses on a prediction.

One training, of a base or of a skill, from its start or its checkpoint to its end or a stop.
"""

import math
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, distributed, nn
from torch.nn import functional

from clawfleet.engine.motion.frames import ORIENTATION, POSITIONS, TRANSLATION
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.motion.solver import find_device, using_threads
from clawfleet.errors import InputError
from clawfleet.training.checkpoint import CHECKPOINT, Checkpoint, read_checkpoint, write_curve
from clawfleet.training.config import Schedule
from clawfleet.training.models import Learner

_MOMENTUM = 0.9


class Muon:
    def __init__(self, matrices: Iterable[Tensor]) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self._groups = list(by_shape.values())
        self.momenta = [group[0].new_zeros(len(group), *shape) for shape, group in by_shape.items()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Applies the gradients and clears them."""
        for group, momentum in zip(self._groups, self.momenta, strict=True):
            gradients = torch.stack([matrix.grad for matrix in group])  # type: ignore[misc]
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            for matrix, update in zip(group, orthogonalise(gradients.lerp_(momentum, _MOMENTUM)), strict=True):
                matrix.sub_(update, alpha=rate)
                matrix.grad = None


def orthogonalise(matrices: Tensor) -> Tensor:
    """(B, m, n) matrices with their singular values taken near 1, by Keller Jordan's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


_TIMED_SHARE = 0.03  # of Adam's rate, for what depends on τ: a gait is all but fixed by its history and command


class Optimiser:
    def __init__(self, model: nn.Module, schedule: Schedule, steps: int) -> None:
        self._schedule, self._steps = schedule, steps
        matrices, timed, rest = _groups(model) if schedule.muon_rate else ([], [], list(model.parameters()))
        self._muon = Muon(matrices)
        self._adam = torch.optim.AdamW(
            [{"params": rest}, {"params": timed}],
            betas=(0.9, 0.98 if schedule.muon_rate else 0.999),
            weight_decay=schedule.weight_decay,
            fused=True,
        )

    def step(self, step: int) -> None:
        """Applies the gradients and clears them. Steps count from 0."""
        schedule = self._schedule
        scale = min((step + 1) / max(schedule.warmup, 1), (1 - step / self._steps) ** schedule.decay)
        for group, share in zip(self._adam.param_groups, (1, _TIMED_SHARE), strict=True):
            group["lr"] = schedule.rate * share * scale
        self._adam.step()
        self._adam.zero_grad()
        self._muon.step(schedule.muon_rate * scale)

    def state(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "muon": self._muon.momenta}

    def restore(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for momentum, stored in zip(self._muon.momenta, state["muon"], strict=True):
            momentum.copy_(stored)


def _groups(model: nn.Module) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The blocks' matrices, what depends on τ, and the rest."""
    matrices: list[Tensor] = []
    timed: list[Tensor] = []
    rest: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if "t_embedder" in name or name.endswith("adaLN_modulation.1.weight"):
            timed.append(parameter)
        elif parameter.ndim == 2 and ("blocks" in name or "zero_linears" in name):
            matrices.append(parameter)
        else:
            rest.append(parameter)
    return matrices, timed, rest


T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone writes."""
        return self.rank == 0

    def share(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def ask_leader(self, work: Callable[[], T]) -> T:
        """The leader alone does `work`. All get its value, or its refusal."""
        outcome: T | InputError | None = None
        try:
            outcome = work() if self.leads else None
        except InputError as error:
            outcome = error
        if isinstance(outcome := self.share(outcome), InputError):
            raise outcome
        return cast(T, outcome)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """In place. DistributedDataParallel regroups its sums after the first step, which a resume would not repeat."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))


@contextmanager
def join_process_group(device: str | None) -> Iterator[ProcessGroup]:
    """With no device given, a GPU if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if not distributed.is_torchelastic_launched():
        yield ProcessGroup(find_device(device))
        return
    if device not in ("cpu", "cuda"):
        raise InputError(f"--device: under torchrun, expected cpu or cuda, found {device!r}")
    own = find_device(f"cuda:{os.environ['LOCAL_RANK']}" if device == "cuda" else device)
    if device == "cuda":
        torch.cuda.set_device(own)
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield ProcessGroup(own, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@dataclass(frozen=True, eq=False)
class Examples:
    chunks: np.ndarray  # (N, 20, 219), mapped from their file
    rows: np.ndarray  # (n,), those to train on
    inputs: np.ndarray  # (n, k) float32, of the condition's encoder


@dataclass(frozen=True)
class TrainingBatch:
    history: Tensor
    future: Tensor
    inputs: Tensor
    noise: Tensor
    tau: Tensor


def batches(examples: Examples, schedule: Schedule, team: ProcessGroup, steps: range) -> Iterator[TrainingBatch]:
    """This process's part of each. The next is read from disk while one is trained on."""
    mine = slice(team.rank, None, team.size)

    def read(step: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = batch_indices(len(examples.rows), schedule.batch, schedule.seed, step)[mine]
        return examples.chunks[examples.rows[chosen]], examples.inputs[chosen]

    generator = torch.Generator(team.device)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read, steps.start)
        for step in steps:
            chunks, inputs = (torch.from_numpy(array).to(team.device) for array in coming.result())
            coming = reader.submit(read, step + 1)
            # Every process draws for the whole batch, so that their number does not change what a chunk gets.
            generator.manual_seed(int(np.random.SeedSequence([schedule.seed, 1, step]).generate_state(1, np.uint64)[0]))
            noise = torch.randn(schedule.batch, HISTORY + FUTURE, COLUMNS, generator=generator, device=team.device)
            tau = schedule.last_tau * torch.rand(schedule.batch, generator=generator, device=team.device)
            history = chunks[:, :HISTORY] + schedule.history_noise * noise[mine, :HISTORY]
            yield TrainingBatch(history, chunks[:, HISTORY:], inputs, noise[mine, HISTORY:], tau[mine])


def batch_indices(count: int, batch: int, seed: int, step: int) -> np.ndarray:
    """A step's examples. Each epoch takes every one once, and a batch may span several epochs."""
    first, end = step * batch, (step + 1) * batch
    epochs = range(first // count, (end - 1) // count + 1)
    return np.concatenate([_order(count, seed, e)[max(first - e * count, 0) : end - e * count] for e in epochs])


@lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


SIGMA = 1e-6  # the share of noise that is left at τ = 1
_PELVIS, _LEFT_HIP, _RIGHT_HIP, _LEFT_TOE, _RIGHT_TOE = (POSITIONS.start + 3 * joint for joint in (0, 1, 2, 10, 11))
_LEGS = [3 + 3 * joint + axis for joint in (1, 2, 4, 5) for axis in range(3)]  # rotations of the hips and knees


def along_path(future: Tensor, noise: Tensor, tau: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
    """The noisy frames at times `tau` (B,), and what the network should give for them."""
    tau = tau[:, None, None]
    noisy = (1 - (1 - SIGMA) * tau) * noise + tau * future
    return noisy, future if prediction == "sample" else future - (1 - SIGMA) * noise


def _column_weights() -> Tensor:
    weights = torch.ones(COLUMNS)
    weights[TRANSLATION], weights[ORIENTATION], weights[POSITIONS] = 15, 5, 2
    weights[_LEFT_TOE : _RIGHT_TOE + 3] = weights[_PELVIS : _RIGHT_HIP + 3] = 4
    weights[_LEGS] = 2.5
    return weights / weights.sum()


_WEIGHTS = _column_weights()


def gait_loss(error: Tensor) -> Tensor:
    """From the errors (B, 15, 219). Those that re-centring hands on to every later chunk count most."""

    def size(values: Tensor) -> Tensor:
        return functional.smooth_l1_loss(values, torch.zeros_like(values), reduction="none", beta=0.002)

    last = error[:, -1]
    heading = (last[:, _LEFT_HIP : _LEFT_HIP + 3] - last[:, _RIGHT_HIP : _RIGHT_HIP + 3]) / 0.18
    kept = torch.cat([last[:, :3], last[:, [4, _LEFT_TOE + 1, _RIGHT_TOE + 1]], heading[:, ::2]], 1)
    jitter = error[..., :6].diff(dim=1)
    # The square keeps rare chunks, such as the widest turns from a seat, from being written off as outliers.
    columns = (size(error) + 5 * error.square()) @ _WEIGHTS.to(error.device)
    return columns.mean() + 0.4 * size(kept).mean() + 0.3 * size(jitter).mean()


LOSSES = {"mse": lambda error: error.square().mean(), "gait": gait_loss}

Report = Callable[[int, int, float], None]  # steps taken, steps planned, the last one's loss
_LAST = 100  # steps whose mean loss is the result


class TrainingDiverged(Exception):
    """The loss or its gradient is no longer a number."""


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    name: str
    folder: Path
    schedule: Schedule
    examples: Examples
    make_learner: Callable[[], Learner]
    one_thread: bool
    identity: dict[str, Any]  # what decides the result, beside the schedule
    extras: dict[str, Any]

    @property
    def steps(self) -> int:
        return self.schedule.length(len(self.examples.rows))

    @property
    def settings(self) -> dict[str, Any]:
        length = {"steps": self.steps} if self.schedule.decay else {}  # at a constant rate, a training can be extended
        return self.identity | self.schedule.model_dump(exclude={"steps", "epochs", "checkpoint_every"}) | length


def fit(stage: TrainingStage, team: ProcessGroup, resume: bool, report: Report) -> dict[str, Any]:
    """After Ctrl-C it ends the step, writes a checkpoint and raises KeyboardInterrupt."""
    if stage.schedule.batch < team.size:
        raise InputError(f"batch: {stage.schedule.batch} chunks cannot be shared among {team.size} processes")
    with ExitStack() as stack, using_threads(1 if stage.one_thread else torch.get_num_threads()):
        stored = team.ask_leader(lambda: _claim(stage, resume, stack))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(stage.schedule.seed)
            learner = stage.make_learner()
        learner.trained.load_state_dict(stored.trained if stored else team.share(learner.trained.state_dict()))
        learner.frozen.to(team.device)
        optimiser = Optimiser(learner.trained.to(team.device), stage.schedule, stage.steps)
        if stored:
            optimiser.restore(stored.optimiser)
        losses = stored.losses.tolist() if stored else []

        stop = stack.enter_context(_deferred_stop())
        steps = range(len(losses), stage.steps)
        for step, batch in zip(steps, batches(stage.examples, stage.schedule, team, steps), strict=True):
            loss, stopping = _gradients(learner, batch, stage.schedule, team, stop.is_set())
            if not math.isfinite(loss):
                cause = f"the loss or its gradient is not finite at step {step + 1}"
                raise TrainingDiverged(f"{stage.name}: {cause}; lower the rate in --config, and give --resume")
            optimiser.step(step)
            losses.append(loss)
            if team.leads:
                if stopping or len(losses) == stage.steps or len(losses) % stage.schedule.checkpoint_every == 0:
                    _save(stage, learner, optimiser, torch.tensor(losses))
                report(len(losses), stage.steps, loss)
            if stopping:
                raise KeyboardInterrupt
    if stop.is_set() and team.size == 1:  # during the last step
        raise KeyboardInterrupt
    last = losses[-_LAST:]
    return {
        "output": str(stage.folder),
        "chunks": len(stage.examples.rows),
        "steps": len(losses),
        "loss": sum(last) / len(last),
    }


def _gradients(
    learner: Learner, batch: TrainingBatch, schedule: Schedule, team: ProcessGroup, stop: bool
) -> tuple[float, bool]:
    """Leaves the whole batch's gradients on the parameters. Returns its loss, and whether any process is to stop."""
    noisy, target = along_path(batch.future, batch.noise, batch.tau, learner.prediction)
    with torch.autocast(team.device.type, torch.bfloat16, enabled=schedule.precision == "bfloat16"):
        predicted = learner.predict(batch.history, noisy, batch.tau, batch.inputs)
    loss = LOSSES[schedule.loss](predicted.float() - target) * (len(noisy) / schedule.batch)
    loss.backward()
    parameters, news = list(learner.trained.parameters()), torch.stack([loss.detach(), loss.new_tensor(stop)])
    team.add_up([*(parameter.grad for parameter in parameters if parameter.grad is not None), news])
    norm = nn.utils.clip_grad_norm_(parameters, schedule.clip or math.inf)
    total, stops = news.tolist()
    return total if norm.isfinite() else math.nan, stops > 0


def _claim(stage: TrainingStage, resume: bool, stack: ExitStack) -> Checkpoint | None:
    folder = stage.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise InputError(f"--output {folder}: another process is training there") from None
    except OSError as error:
        raise InputError(f"--output {folder}: {error.strerror}") from None
    for draft in folder.glob(".*.draft"):  # of a process that was killed
        draft.unlink()
    if not (folder / CHECKPOINT).exists():
        return None
    if not resume:
        raise InputError(f"--output {folder}: holds a checkpoint; give --resume to go on, or choose another folder")
    stored = read_checkpoint(folder)
    stored.check_settings(folder, stage.settings)
    if len(stored.losses) > stage.steps:
        raise InputError(
            f"--resume {folder}: has had {len(stored.losses)} steps, more than the {stage.steps} asked for"
        )
    if len(stored.losses) == stage.steps < stored.steps:  # ended where it stands, so no step will record that
        replace(stored, steps=stage.steps).write(folder)
    return stored


def _save(stage: TrainingStage, learner: Learner, optimiser: Optimiser, losses: Tensor) -> None:
    trained, network = learner.trained.state_dict(), learner.network().state_dict()
    write_curve(stage.folder, losses.numpy(), stage.name)  # first: a finished checkpoint is not written again
    Checkpoint(stage.settings, stage.extras, stage.steps, losses, trained, optimiser.state(), network).write(
        stage.folder
    )


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turns the KeyboardInterrupt of a signal's handler into an event, so that no step is left half applied."""
    stop = threading.Event()

    def defer(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except KeyboardInterrupt:
            stop.set()

    handlers: dict[int, Any] = {n: h for n in (signal.SIGINT, signal.SIGTERM) if callable(h := signal.getsignal(n))}
    for number in handlers:
        signal.signal(number, defer)
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
