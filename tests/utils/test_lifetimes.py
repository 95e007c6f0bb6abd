import threading
from contextlib import ExitStack, contextmanager

import pytest

from clawfleet.utils.lifetimes import SharedResources, in_own_thread


@contextmanager
def logged(events, fail_at=None):
    for event in ("open", "close"):
        if event == fail_at:
            raise OSError(event)
        events.append((event, threading.current_thread().name))
        if event == "open":
            yield len(events)


def test_a_shared_resource_lasts_from_its_first_user_to_its_last():
    shared, events, first = SharedResources(), [], ExitStack()
    with pytest.raises(OSError, match="open"):
        first.enter_context(shared.use("a", lambda: logged(events, "open")))
    assert first.enter_context(shared.use("a", lambda: logged(events))) == 1
    with shared.use("a", lambda: logged(events)) as second:
        first.close()
        assert second == len(events) == len(shared) == 1
    assert len(events) == 2 and not shared


def test_a_context_is_entered_and_left_in_its_thread():
    with in_own_thread(logged(events := []), "own") as value:
        assert value == len(events) == 1
    assert events == [("open", "own"), ("close", "own")]


@pytest.mark.parametrize("event", ["open", "close"])
def test_the_threads_errors_reach_the_caller(event):
    with pytest.raises(OSError, match=event), in_own_thread(logged([], event), "own"):
        pass
