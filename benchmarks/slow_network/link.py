"""Two hosts on one machine: network namespaces joined by a veth pair, which `tc tbf` slows down."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

CABLE, PORT = "cable", 29500
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for documentation, and known only inside the namespaces
LEAST_BURST_BYTES, BURST_SECONDS = (
    16_384,
    2e-4,
)  # with the least burst, a link of 10 Gbit/s carries under half that


class UnavailableError(Exception):
    """This machine cannot make the link."""


@dataclass(frozen=True)
class Link:
    namespaces: tuple[str, str]

    def torchrun(self, *analysis, ranks=2):
        """Runs a program on `ranks` ranks of each host."""
        options = [
            "--nnodes=2",
            f"--nproc-per-node={ranks}",
            f"--master-addr={ADDRESSES[0]}",
            f"--master-port={PORT}",
        ]
        return self.python(
            lambda index: ["-m", "torch.distributed.run", *options, f"--node-rank={index}", *analysis]
        )

    def start(self, index, arguments, **streams):
        """Starts Python on one host, with one thread for torch."""
        settings = {"GLOO_SOCKET_IFNAME": CABLE, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.Popen(
            ["ip", "netns", "exec", self.namespaces[index], sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=os.environ | settings,
            preexec_fn=partial(os.sched_setaffinity, 0, [_core(index)]),
            stdin=subprocess.DEVNULL,
            **streams,
        )

    def python(self, arguments, timeout=1800):
        """Runs Python on each host with `arguments(index)`. Returns what the first printed on stdout."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            hosts = [
                self.start(index, arguments(index), stdout=errors if index else out, stderr=errors)
                for index in range(2)
            ]
            try:
                statuses = _statuses(hosts, timeout)
            finally:
                for host in hosts:
                    host.terminate()  # its ranks end with it
                for host in hosts:
                    host.wait()
            out.seek(0)
            errors.seek(0)
            if statuses != [0, 0]:
                raise RuntimeError(f"The hosts ended with {statuses}:\n{errors.read()[-6000:]}")
            return out.read()


def _core(index):
    """Each host has one core of its own, if there are two to go round."""
    cores = sorted(os.sched_getaffinity(0))
    return cores[index * len(cores) // 2]


def _statuses(hosts, timeout):
    """When one host fails, the other would wait for it in vain."""
    deadline = time.monotonic() + timeout
    while None in (statuses := [host.poll() for host in hosts]):
        if any(statuses) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return statuses


def crossed_bytes():
    """On a rank: what its host has sent and received over the cable, headers included."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counts = line.partition(":")
        if name.strip() == CABLE:
            return int(counts.split()[8]), int(counts.split()[0])
    raise UnavailableError("This process is not on one of the link's hosts.")


@contextlib.contextmanager
def slow_link(bits_per_second=None):
    """The rate holds for each direction. With none, the cable is as fast as the machine."""
    if sys.platform != "linux" or os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        raise UnavailableError("Making network namespaces needs Linux, root and iproute2.")
    first, second = (f"shardplan-{secrets.token_hex(4)}" for _ in range(2))
    with contextlib.ExitStack() as made:
        for name in (first, second):
            _run(f"ip netns add {name}")
            made.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add {CABLE} netns {first} type veth peer {CABLE} netns {second}")
        for name, address in zip((first, second), ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {CABLE}")
            _run(f"ip -n {name} link set {CABLE} up")
            _run(f"ip -n {name} link set lo up")
            # Every Linux has Reno. The machine's default may be BBR, which stalls now and then to probe.
            _run(f"ip -n {name} route replace 192.0.2.0/24 dev {CABLE} congctl reno")
            if bits_per_second:
                # The queue is long enough to lose no packet, as on a cluster's network.
                burst = max(LEAST_BURST_BYTES, round(bits_per_second / 8 * BURST_SECONDS))
                shape = f"rate {bits_per_second:.0f}bit burst {burst}b limit 16mb"
                _run(f"tc -n {name} qdisc add dev {CABLE} root tbf {shape}")
        yield Link((first, second))


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"`{command}` failed: {done.stderr.strip()}")
