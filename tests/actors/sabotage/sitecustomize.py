"""On a run's PYTHONPATH, this breaks its actors as SABOTAGE says.

`start`, or the key of a poisonous episode, makes a simulator abort. `stall` keeps one simulator from ever starting,
and lets no worker register with Ray until four have been started.
`devices` breaks the first simulator and the first motion server for as long as their processes live.
"""

import builtins
import os
import sys
import time
from pathlib import Path


def abort(words):
    print(words, file=sys.stderr, flush=True)
    os.abort()


def is_first(name):
    """True once in the whole run."""
    try:
        Path(os.environ["SABOTAGE_FOLDER"], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_for_other_workers(count):
    folder, deadline = Path(os.environ["SABOTAGE_FOLDER"]), time.monotonic() + 60
    (folder / f"worker-{os.getpid()}").touch()
    while len(list(folder.glob("worker-*"))) < count and not (folder / "alone").exists():
        if time.monotonic() > deadline:
            (folder / "alone").touch()
        time.sleep(0.05)


def break_for_good(cls, method, words, after):
    real, calls, broken = getattr(cls, method), [], []

    def call(*args):
        calls.append(method)
        if broken or (len(calls) > after and is_first(method)):
            broken.append(True)
            raise RuntimeError(words)
        return real(*args)

    setattr(cls, method, call)


def break_generator(generator):
    load = generator.__init__

    def load_unless_resetting(*args):
        if Path(os.environ["SABOTAGE_FOLDER"], "generate").exists() and is_first("resetting"):
            raise RuntimeError("CUDA-capable device is busy")
        load(*args)

    generator.__init__ = load_unless_resetting
    break_for_good(generator, "generate", "CUDA error: an illegal memory access", after=3)


def break_devices():
    from clawfleet.engine.simulator import WorldSimulator

    real_import = builtins.__import__

    def import_and_break(name, *args, **options):  # so that only the motion server imports PyTorch
        module = real_import(name, *args, **options)
        if name == "clawfleet.engine.generator":
            builtins.__import__ = real_import
            break_generator(module.MotionGenerator)
        return module

    builtins.__import__ = import_and_break
    break_for_good(WorldSimulator, "step", "GL_CONTEXT_LOST", after=1)


def sabotage(target):
    import resource

    from clawfleet.engine.simulator import WorldSimulator

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if target == "stall":
        wait_for_other_workers(4)  # a host, a motion server and two simulators
    open_world, step, poisoned = WorldSimulator.open, WorldSimulator.step, set()

    def open_and_note(self, job_id, episode, *rest):
        if target == "start":
            abort("no graphics context")
        if target == "stall" and is_first("stall"):
            time.sleep(3600)
        if episode.key == target:
            poisoned.add(job_id)
        return open_world(self, job_id, episode, *rest)

    WorldSimulator.open = open_and_note
    WorldSimulator.step = lambda self, job_id, *rest: (
        abort("bad mesh") if job_id in poisoned else step(self, job_id, *rest)
    )


if any("default_worker.py" in word or "setup_worker.py" in word for word in sys.orig_argv[1:2]):
    break_devices() if os.environ["SABOTAGE"] == "devices" else sabotage(os.environ["SABOTAGE"])
