"""The supervisor's promises, for each way of starting a child."""

import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from shardplan.processes import CrashError, MemoryLimitError, Supervisor, TimeLimitError
from tests.workers.stack import is_alive, until

PARENT = """
import signal, sys, time
from shardplan.processes import Supervisor

PROGRAM = "import time, shardplan.processes as p; p.connect_to_parent()[0].send(1); time.sleep(600)"

def sleep(channel):
    channel.send(1)
    time.sleep(600)

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Supervisor() as supervisor:
        supervisor.from_fork_server(sleep)
        supervisor.run([sys.executable, "-c", PROGRAM]).send(None)
        for _ in range(2):  # each inherits the channels of the children before it
            supervisor.fork(sleep)
        try:
            print(*(child.pid for child in supervisor.children if child.receive()), flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(0.2)
            print([child.status() for child in supervisor.children])
"""


@pytest.mark.parametrize("ending", ["killed", "Ctrl-C"])
def test_no_child_outlives_its_parent_and_ctrl_c_is_the_parents_alone(tmp_path, ending):
    (script := tmp_path / "parent.py").write_text(PARENT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], text=True, process_group=0, **pipes) as parent:
        children = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(children) == 4
        if ending == "killed":
            parent.kill()
        else:
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.communicate() == (f"{[None] * 4}\n", "")
        until(lambda: not any(map(is_alive, children)), 20)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("import os; os._exit(7)", CrashError, "exited with 7"),
        ("import os; os.kill(os.getpid(), 9)", CrashError, "killed by SIGKILL"),
        ("import time; held = b'x' * (80 << 20); time.sleep(600)", MemoryLimitError, "67,108,864 bytes"),
    ],
)
def test_an_error_names_its_cause(code, error, message):
    with Supervisor() as supervisor, pytest.raises(error, match=message):
        list(supervisor.run([sys.executable, "-c", code]).messages(60, 64 << 20))


def test_a_program_that_is_missing_is_named():
    with Supervisor() as supervisor, pytest.raises(CrashError, match=r"could not be started .*absent"):
        supervisor.run(["/absent"])


def test_a_parent_with_no_file_descriptor_left_is_told_that_the_child_did_not_start():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Supervisor() as supervisor, pytest.raises(CrashError, match=r"could not be started .*open files"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            supervisor.fork(print)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_forked_child_takes_messages_while_it_watches_its_parent():
    def echo(channel):
        while True:
            time.sleep(0.05)  # the message waits unread
            channel.send(channel.recv())

    with Supervisor() as supervisor:
        child = supervisor.fork(echo)
        assert [child.send(number) or child.receive() for number in range(3)] == [0, 1, 2]


def test_a_child_past_its_time_limit_is_killed_with_its_descendants():
    with Supervisor() as supervisor:
        child = supervisor.run(["sh", "-c", "sleep 600 & wait"])
        (grandchild,) = until(psutil.Process(child.pid).children)
        started = time.monotonic()
        with pytest.raises(TimeLimitError):
            list(child.messages(0.3))
        assert time.monotonic() - started >= 0.3
    assert child.status() == -signal.SIGKILL
    until(lambda: not is_alive(grandchild), 5)


def test_with_a_grace_period_a_child_may_end_by_itself():
    with Supervisor(grace_seconds=60) as supervisor:
        child = supervisor.run(["sh", "-c", "cat; sleep 0.1; exit 3"])
    assert child.status() == 3
