import signal
import subprocess
import sys
import time

SLOW_TO_STOP = """
import sys
from clawfleet.cli.main import handle_stops
handle_stops()
try:
    print("up", flush=True)
    sys.stdin.readline()
except KeyboardInterrupt:
    print("stopping", flush=True)
    sys.stdin.readline()
    print("stopped")
"""


def stopped_twice(second):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SLOW_TO_STOP], **pipes) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "stopping\n"
        time.sleep(0.2)
        process.send_signal(second)
        return process.communicate("\n")[0], process.returncode


def test_a_second_ctrl_c_does_not_wait_for_the_clean_stop():
    assert stopped_twice(signal.SIGINT) == ("", 130)


def test_a_scheduler_that_repeats_itself_does_not_spoil_the_clean_stop():
    assert stopped_twice(signal.SIGTERM) == ("stopped\n", 0)
