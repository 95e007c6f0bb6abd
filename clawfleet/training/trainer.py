"""The training loop, with its optimiser, its batches and its coordination of the processes that `torchrun` starts.

`Trainer` is the loop. `train_stage` runs it on a dataset, with checkpoints, for `train base` and `train skill`. The
bundled model's training gives it batches of its own.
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
from torch import Tensor, distributed, nn

from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.motion.solver import find_device, using_threads
from clawfleet.errors import InputError
from clawfleet.training.checkpoint import CHECKPOINT, Checkpoint, read_checkpoint, write_curve
from clawfleet.training.config import Schedule
from clawfleet.training.models import LOSSES, Learner, along_path
from clawfleet.utils.files import lock_folder

_MOMENTUM = 0.9  # Muon's
# Parameters that depend on τ get this fraction of Adam's rate, since history and command almost determine a gait.
_TIME_RATE_SHARE = 0.03
_MEAN_LOSS_STEPS = 100  # the reported loss is the mean of the last so many steps

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train one model together: those that `torchrun` started, or this one alone."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Only the leader writes files."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Returns the leader's value in every process."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def run_on_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` in the leader only. Every process gets its result, or raises its InputError."""
        result: T | InputError | None = None
        try:
            result = work() if self.is_leader else None
        except InputError as error:
            result = error
        if isinstance(result := self.broadcast(result), InputError):
            raise result
        return cast(T, result)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sums each tensor over all processes, in place.

        DistributedDataParallel regroups its sums after the first step, so a resumed training would get other bits.
        """
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))


@contextmanager
def join_process_group(device: str | None) -> Iterator[ProcessGroup]:
    """Joins `torchrun`'s processes, if it started this one. The default device is a GPU if there is one."""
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


@dataclass(frozen=True)
class TrainingBatch:
    """The arguments of `Learner.predict` for one step, and what it should return."""

    history: Tensor
    noisy: Tensor
    tau: Tensor
    inputs: Tensor | list[Tensor]
    target: Tensor


class TrainingDiverged(Exception):
    """The loss or its gradient is NaN or infinite."""


class Trainer:
    """The training loop. It starts from the `stored` checkpoint, or else from the leader's weights."""

    def __init__(
        self, learner: Learner, schedule: Schedule, steps: int, group: ProcessGroup, stored: Checkpoint | None = None
    ) -> None:
        self.learner, self._schedule, self._group = learner, schedule, group
        weights = stored.trained if stored else group.broadcast(learner.trained.state_dict())
        learner.trained.load_state_dict(weights)
        learner.frozen.to(group.device)
        self.optimiser = Optimiser(learner.trained.to(group.device), schedule, steps)
        self.losses: list[float] = []  # one for each step taken
        if stored:
            self.optimiser.restore(stored.optimiser)
            self.losses = stored.losses.tolist()

    def run(self, batches: Iterable[TrainingBatch], after_step: Callable[[bool], None]) -> None:
        """Takes a step on each batch. Ctrl-C or SIGTERM raises KeyboardInterrupt, but only between steps.

        `after_step` is told whether the training is about to stop for such a signal.
        """
        with _deferred_stop() as stop:
            for step, batch in enumerate(batches, len(self.losses)):
                loss, stopping = self._compute_gradients(batch, stop.is_set())
                if not math.isfinite(loss):
                    raise TrainingDiverged(f"the loss or its gradient is not finite at step {step + 1}")
                self.optimiser.step(step)
                self.losses.append(loss)
                after_step(stopping)
                if stopping:
                    raise KeyboardInterrupt
        if stop.is_set() and self._group.size == 1:  # the signal came during the last step
            raise KeyboardInterrupt

    def _compute_gradients(self, batch: TrainingBatch, stop: bool) -> tuple[float, bool]:
        """Sums the gradients over all processes. Returns the whole batch's loss, and whether any of them must stop."""
        schedule, group = self._schedule, self._group
        with torch.autocast(group.device.type, torch.bfloat16, enabled=schedule.precision == "bfloat16"):
            predicted = self.learner.predict(batch.history, batch.noisy, batch.tau, batch.inputs)
        loss = LOSSES[schedule.loss](predicted.float() - batch.target) * (len(batch.noisy) / schedule.batch)
        loss.backward()
        parameters = list(self.learner.trained.parameters())
        loss_and_stop = torch.stack([loss.detach(), loss.new_tensor(stop)])
        group.all_reduce([*(parameter.grad for parameter in parameters if parameter.grad is not None), loss_and_stop])
        norm = nn.utils.clip_grad_norm_(parameters, schedule.clip or math.inf)
        total, stops = loss_and_stop.tolist()
        return total if norm.isfinite() else math.nan, stops > 0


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


class Muon:
    """Momentum SGD whose matrix updates are orthogonalised. torch has it only from 2.9, and one matrix at a time."""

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
    """Brings the singular values of (B, m, n) matrices near 1, by Keller Jordan's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimiser:
    """AdamW alone, as in the paper, or with Muon on the blocks' matrices, which suits a short training."""

    def __init__(self, model: nn.Module, schedule: Schedule, steps: int) -> None:
        self._schedule, self._steps = schedule, steps
        matrices, time_dependent, rest = _parameter_groups(model, with_muon=schedule.muon_rate > 0)
        self._muon = Muon(matrices)
        self._adam = torch.optim.AdamW(
            [{"params": rest}, {"params": time_dependent}],
            betas=(0.9, 0.98 if schedule.muon_rate else 0.999),
            weight_decay=schedule.weight_decay,
            fused=True,
        )

    def step(self, step: int) -> None:
        """Applies the gradients and clears them. Steps count from 0."""
        schedule = self._schedule
        scale = min((step + 1) / max(schedule.warmup, 1), (1 - step / self._steps) ** schedule.decay)
        for group, share in zip(self._adam.param_groups, (1, _TIME_RATE_SHARE), strict=True):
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


def _parameter_groups(model: nn.Module, with_muon: bool) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Splits the parameters into the blocks' matrices, those that depend on τ, and the rest."""
    if not with_muon:
        return [], [], list(model.parameters())
    matrices: list[Tensor] = []
    time_dependent: list[Tensor] = []
    rest: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if "t_embedder" in name or name.endswith("adaLN_modulation.1.weight"):
            time_dependent.append(parameter)
        elif parameter.ndim == 2 and ("blocks" in name or "zero_linears" in name):
            matrices.append(parameter)
        else:
            rest.append(parameter)
    return matrices, time_dependent, rest


@dataclass(frozen=True, eq=False)
class Examples:
    chunks: np.ndarray  # (N, 20, 219), memory-mapped
    rows: np.ndarray  # (n,), the chunks to train on
    inputs: np.ndarray  # (n, k) float32, each row's input to the condition encoder


def _batches(
    examples: Examples, schedule: Schedule, prediction: str, group: ProcessGroup, steps: range
) -> Iterator[TrainingBatch]:
    """Yields this process's part of each step's batch, while a thread reads the next from disk.

    A batch and its noise depend only on the seed and the step's number, so a checkpoint needs no generator state.
    """
    mine = slice(group.rank, None, group.size)

    def read(step: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = batch_indices(len(examples.rows), schedule.batch, schedule.seed, step)[mine]
        return examples.chunks[examples.rows[chosen]], examples.inputs[chosen]

    generator = torch.Generator(group.device)
    with ThreadPoolExecutor(1) as reader:
        prefetched = reader.submit(read, steps.start)
        for step in steps:
            chunks, inputs = (torch.from_numpy(array).to(group.device) for array in prefetched.result())
            prefetched = reader.submit(read, step + 1)
            # Every process draws for the whole batch, so a chunk's noise does not depend on the process count.
            generator.manual_seed(int(np.random.SeedSequence([schedule.seed, 1, step]).generate_state(1, np.uint64)[0]))
            noise = torch.randn(schedule.batch, HISTORY + FUTURE, COLUMNS, generator=generator, device=group.device)
            tau = schedule.last_tau * torch.rand(schedule.batch, generator=generator, device=group.device)
            history = chunks[:, :HISTORY] + schedule.history_noise * noise[mine, :HISTORY]
            noisy, target = along_path(chunks[:, HISTORY:], noise[mine, HISTORY:], tau[mine], prediction)
            yield TrainingBatch(history, noisy, tau[mine], inputs, target)


def batch_indices(count: int, batch: int, seed: int, step: int) -> np.ndarray:
    """The examples of one step. Each epoch takes every example once, and a batch may span several epochs."""
    first, end = step * batch, (step + 1) * batch
    epochs = range(first // count, (end - 1) // count + 1)
    return np.concatenate([_epoch_order(count, seed, e)[max(first - e * count, 0) : end - e * count] for e in epochs])


@lru_cache(2)
def _epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    """The training of one network: the base, or one skill's adapter."""

    name: str
    folder: Path
    schedule: Schedule
    examples: Examples
    make_learner: Callable[[], Learner]
    one_thread: bool
    identity: dict[str, Any]  # the model, data and base: with the schedule, all that affects the result
    extras: dict[str, Any]  # stored in the checkpoint for `train export`

    @property
    def steps(self) -> int:
        return self.schedule.length(len(self.examples.rows))

    @property
    def settings(self) -> dict[str, Any]:
        length = {"steps": self.steps} if self.schedule.decay else {}  # at a constant rate, a training can be extended
        return self.identity | self.schedule.model_dump(exclude={"steps", "epochs", "checkpoint_every"}) | length


def train_stage(
    stage: TrainingStage, group: ProcessGroup, resume: bool, report: Callable[[int, int, float], None]
) -> dict[str, Any]:
    """Trains a stage from its start or its checkpoint, and returns a summary.

    `report` gets the steps taken, the steps planned and the last loss. After Ctrl-C this finishes the step, writes a
    checkpoint and raises KeyboardInterrupt.
    """
    schedule = stage.schedule
    if schedule.batch < group.size:
        raise InputError(f"batch: {schedule.batch} chunks cannot be shared among {group.size} processes")
    with ExitStack() as stack, using_threads(1 if stage.one_thread else torch.get_num_threads()):
        stored = group.run_on_leader(lambda: _open_folder(stage, resume, stack))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(schedule.seed)
            learner = stage.make_learner()
        trainer = Trainer(learner, schedule, stage.steps, group, stored)
        losses = trainer.losses

        def after_step(stopping: bool) -> None:
            if group.is_leader:
                if stopping or len(losses) == stage.steps or len(losses) % schedule.checkpoint_every == 0:
                    _save_checkpoint(stage, trainer)
                report(len(losses), stage.steps, losses[-1])

        steps = range(len(losses), stage.steps)
        trainer.run(_batches(stage.examples, schedule, learner.prediction, group, steps), after_step)
    last = losses[-_MEAN_LOSS_STEPS:]
    return {
        "output": str(stage.folder),
        "chunks": len(stage.examples.rows),
        "steps": len(losses),
        "loss": sum(last) / len(last),
    }


def _save_checkpoint(stage: TrainingStage, trainer: Trainer) -> None:
    losses = torch.tensor(trainer.losses)
    trained, network = trainer.learner.trained.state_dict(), trainer.learner.network().state_dict()
    # The curve goes first: once the last checkpoint exists, a resume writes nothing more.
    write_curve(stage.folder, losses.numpy(), stage.name)
    optimiser = trainer.optimiser.state()
    Checkpoint(stage.settings, stage.extras, stage.steps, losses, trained, optimiser, network).write(stage.folder)


def _open_folder(stage: TrainingStage, resume: bool, stack: ExitStack) -> Checkpoint | None:
    """Locks the stage's folder until `stack` closes, and returns the checkpoint to resume from, if any."""
    folder = stage.folder
    stack.enter_context(lock_folder(folder, "another process is training there"))
    for draft in folder.glob(".*.draft"):  # left by a process that was killed
        draft.unlink()
    if not (folder / CHECKPOINT).exists():
        return None
    if not resume:
        raise InputError(f"--output {folder}: holds a checkpoint; give --resume to continue, or choose another folder")
    stored = read_checkpoint(folder)
    stored.check_settings(folder, stage.settings)
    if len(stored.losses) > stage.steps:
        raise InputError(
            f"--resume {folder}: has had {len(stored.losses)} steps, more than the {stage.steps} asked for"
        )
    if len(stored.losses) == stage.steps < stored.steps:  # --steps ends it here, so no step will record the new length
        replace(stored, steps=stage.steps).write(folder)
    return stored
