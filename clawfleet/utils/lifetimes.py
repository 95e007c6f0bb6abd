"""Resources that outlive the call that opens them: shared among several users, or held by a thread of their own."""

import ctypes
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Event, RLock, Thread
from typing import Any, TypeVar

T = TypeVar("T")


def never_free(value: object) -> None:
    """For a context that a forked child inherits. Freeing it, even at exit, would close what belongs to the parent."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class SharedResources:
    """Opens a resource for its first user, and closes it after its last. Thread-safe. A forked child has none."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[Any, ExitStack]] = {}
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def __len__(self) -> int:
        return len(self._open)

    @contextmanager
    def use(self, key: Hashable, open_resource: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        lock, resources, users = self.lock, self._open, self._users
        with lock:
            if key not in resources:
                stack = ExitStack()
                resources[key] = stack.enter_context(open_resource()), stack
            users[key] += 1
        try:
            yield resources[key][0]
        finally:
            if resources is self._open:
                with lock:
                    users[key] -= 1
                    if not users[key]:
                        resources.pop(key)[1].close()

    def _forget(self) -> None:
        never_free(self._open)
        self.lock = RLock()  # held while a resource opens or closes
        self._open = {}
        self._users: Counter[Hashable] = Counter()


@contextmanager
def in_own_thread(context: AbstractContextManager[T], name: str) -> Iterator[T]:
    """Enters and leaves `context` in a new thread, and raises its errors here.

    The thread is a daemon, so it still runs when `atexit` handlers are called.
    """
    entered, left, leave = Future[T](), Future[None](), Event()

    def hold() -> None:
        try:
            with context as value:
                entered.set_result(value)
                leave.wait()
        except BaseException as error:
            (left if entered.done() else entered).set_exception(error)
        if not left.done():
            left.set_result(None)

    Thread(target=hold, name=name, daemon=True).start()
    try:
        yield entered.result()
    finally:
        leave.set()
        left.result()
