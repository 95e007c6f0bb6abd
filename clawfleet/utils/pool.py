"""A pool of worker processes, for CPU work that does not run on the fleet.

It differs from `multiprocessing` and `ProcessPoolExecutor` in two ways that clawfleet needs. A worker that crashes
fails only the call that it was running, and is started again for the next. And workers do not import the user's
`__main__` again, so a script needs no guard.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any, TypeVar

from clawfleet.errors import RunError

T = TypeVar("T")

_WORKER_MAIN = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "  # the parent decides what Ctrl-C does
    f"sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
)
_WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # the pool itself fills the cores
_EXIT_TIMEOUT_S = 5  # between SIGTERM and SIGKILL
_CALLS_PER_WORKER = 2  # in `map_unordered`, so that no worker waits while the caller handles a result

Setup = Callable[[int], AbstractContextManager[Any]]


class WorkerDied(RunError):
    """A worker's process ended during a call, or the pool was closed."""

    def __init__(self, status: int | None) -> None:
        super().__init__(status)
        self.status = status  # as `Popen.returncode`; None if the pool was closed before the call began

    def __str__(self) -> str:
        return "the workers were stopped" if self.status is None else f"a worker ended with status {self.status}"


class WorkerPool:
    """Runs picklable functions in up to `size` processes, each started on first use. Use it as a context manager.

    With `size` 0 the functions run in the caller's thread. With `threads` they run in `size` threads of this process,
    which suits work that only waits.

    `setup` gives each process state that lasts from call to call. It is called there with the worker's index, and
    returns a context manager, whose value becomes the first argument of every function.
    """

    def __init__(self, size: int, *, setup: Setup | None = None, niceness: int = 0, threads: bool = False) -> None:
        self._size = size
        self._threads = ThreadPoolExecutor(max(1, size), "pool")  # each waits for one call
        self._workers = [] if threads else [_Worker(setup and partial(setup, n), niceness) for n in range(size)]
        if setup and not self._workers:
            raise ValueError("setup needs worker processes")
        self._idle: LifoQueue[_Worker] = LifoQueue()  # the last used goes first, since its process is already up
        for worker in reversed(self._workers):
            self._idle.put(worker)

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Waits for a free worker and for the result. Raises what the function raised, or `WorkerDied`. Thread-safe."""
        if not self._workers:
            return function(*args)
        worker = self._idle.get()
        try:
            return worker.call(function, args)
        finally:
            self._idle.put(worker)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """As `call`, without waiting."""
        return self._threads.submit(self.call, function, *args)

    def map(self, function: Callable[..., T], *items: Iterable[Any], chunksize: int = 1) -> Generator[T, None, None]:
        """As the built-in `map`, with the results in order. All items are queued when the first result is asked for."""
        if not self._size:
            yield from map(function, *items)
            return
        rows = zip(*items, strict=False)
        chunks = iter(lambda: list(islice(rows, chunksize)), [])
        for results in self._threads.map(partial(self.call, partial(_call_each, function)), chunks):
            yield from results

    def map_unordered(self, function: Callable[..., T], items: Iterable[Any]) -> Generator[T, None, None]:
        """Yields results as they finish. Items are taken lazily, so few results exist at once however many follow."""
        if not self._size:
            yield from map(function, items)
            return
        items = iter(items)
        running = {self.submit(function, item) for item in islice(items, _CALLS_PER_WORKER * self._size)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            running |= {self.submit(function, item) for item in islice(items, len(done))}
            yield from (future.result() for future in done)

    def close(self) -> None:
        """Drops the calls that have not begun, and ends the processes, even in mid-call. Any thread may call it."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.join()
        self._threads.shutdown()


class _Worker:
    """The parent's handle on one process."""

    def __init__(self, setup: Callable[[], AbstractContextManager[Any]] | None, niceness: int) -> None:
        self._setup, self._niceness = setup, niceness
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False
        self._starting, self._calling = threading.Lock(), threading.Lock()

    def call(self, function: Callable[..., T], args: Sequence[Any]) -> T:
        with self._calling:
            process = self._running_process()
            try:
                self._connection.send((self._setup, function, args))
                response = self._connection.recv_bytes()
            except (EOFError, OSError):
                raise WorkerDied(_reap(process)) from None
        value, error, trace = pickle.loads(response)
        if error:
            raise error from RuntimeError(f"in a worker:\n{trace}")
        return value

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
        if self._process:
            self._process.terminate()

    def join(self) -> None:
        if self._process:
            _reap(self._process)
            with self._calling:  # a call in another thread may not have noticed yet
                self._connection.close()

    def _running_process(self) -> subprocess.Popen[bytes]:
        with self._starting:
            if self._stopped:
                raise WorkerDied(None)
            if self._process and self._process.poll() is None:
                return self._process
            if self._process:
                _reap(self._process)
            self._connection, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _WORKER_MAIN, str(theirs.fileno()), *sys.path],
                    stdin=subprocess.PIPE,  # never written to: the worker ends when it closes
                    stdout=2,  # native libraries print there, and standard output is for results
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _WORKER_ENVIRONMENT,
                )
            if self._niceness:
                niceness = os.getpriority(os.PRIO_PROCESS, 0) + self._niceness
                os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)
            return self._process


def _reap(process: subprocess.Popen[bytes]) -> int:
    """Waits for a process that is ending, kills it if it takes too long, and returns its exit status."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT_S)
    process.kill()
    if process.stdin:
        process.stdin.close()
    return process.wait()


def _call_each(function: Callable[..., T], *args: Any) -> list[T]:
    """The last argument is a chunk of argument tuples. A worker's state, if it has one, comes before it."""
    *state, chunk = args
    return [function(*state, *row) for row in chunk]


def _serve(descriptor: int) -> None:
    """The main function of a worker process."""
    os.set_inheritable(descriptor, False)  # or a child of the worker would hide its death
    signal.signal(signal.SIGTERM, _exit_cleanly)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.basicConfig(format="warning: %(message)s")
    state: list[Any] = []
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection, ExitStack() as stack:
        while True:
            request = connection.recv_bytes()
            try:
                setup, function, args = pickle.loads(request)
                if setup and not state:
                    state.append(stack.enter_context(setup()))
                response = pickle.dumps((function(*state, *args), None, ""))
            except Exception as error:
                response = pickle.dumps((None, _picklable(error), traceback.format_exc()))
            connection.send_bytes(response)


def _exit_cleanly(*_: object) -> None:
    """Unwinds the stack, so that drafts are removed and the worker's state is closed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent has ended, however it did
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    threading.Event().wait(_EXIT_TIMEOUT_S)
    os._exit(1)  # it is stuck in native code


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
