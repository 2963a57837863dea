"""Several hosts on one machine.

Each is a set of network, UTS, pid, mount and time namespaces with a boot id of its own. A bridge
joins them, inside a network namespace that reaches nothing else.
"""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from support import cli
from support.ranks import wait_until

_NAMESPACES = ["--net", "--uts", "--pid", "--mount", "--time"]


class Host:
    def __init__(self, index, switch, stack, scratch):
        self.name, self.address, self._port = f"node{index}", f"10.0.0.{index + 1}", f"port{index}"
        self._switch, self._stack = switch, stack
        (boot_id := scratch / f"boot-id-{index}").write_text(f"{uuid.uuid4()}\n")
        options = ["--fork", "--kill-child", "--mount-proc", f"--monotonic={1000 * (index + 1)}"]
        # Its first process reaps orphans, as any init does.
        init = ["sh", "-c", "echo; sleep infinity & wait"]
        holder = _hold(stack, "unshare", *_NAMESPACES, *options, *init)
        self._init = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
        _in_network(switch, f"ip link add {self._port} type veth peer name eth0 netns {self._init}")
        _in_network(switch, f"ip link set {self._port} master switch up")
        self.run(
            "sh",
            "-ec",
            f'hostname {self.name}; mount --bind "$0" /proc/sys/kernel/random/boot_id; '
            'mount --bind "$1" /etc/hosts; '
            f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            boot_id,
            scratch / "hosts",
        )

    def _inside(self, command):
        return ["nsenter", f"--target={self._init}", *_NAMESPACES, *map(str, command)]

    def run(self, *command, **options):
        return cli.run(*self._inside(command), **options)

    def start(self, *command, env=None):
        env = cli.environment(
            {"GLOO_SOCKET_IFNAME": "eth0", "MASTER_ADDR": "10.0.0.1"} | (env or {})
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(self._inside(command), env=env, **pipes)
        self._stack.enter_context(process)
        self._stack.callback(self.kill)
        return process

    def kill(self):
        """Every process on it at once."""
        if self._init:
            os.kill(self._init, signal.SIGKILL)
            wait_until(lambda: not Path(f"/proc/{self._init}").exists())
            self._init = None

    def cut_off(self):
        _in_network(self._switch, f"ip link set {self._port} nomaster")

    def limit(self, rate):
        bucket = f"root tbf rate {rate} burst 64kb latency 200ms"
        _in_network(self._switch, f"tc qdisc add dev {self._port} {bucket}")
        self.run("tc", "qdisc", "add", "dev", "eth0", *bucket.split())


def _hold(stack, *command):
    holder = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(holder.kill)
    assert holder.stdout.readline()
    return holder


def _in_network(holder, command):
    cli.run("nsenter", f"--target={holder.pid}", "--net", *command.split())


@contextlib.contextmanager
def cluster(count, scratch):
    trial = ["unshare", *_NAMESPACES, "--fork", "ip", "link", "add", "trial", "type", "veth"]
    if done := cli.run(*trial, status=None).stderr:
        pytest.skip(f"several hosts need root, util-linux and iproute2: {done.strip()}")
    names = (f"10.0.0.{index + 1} node{index}\n" for index in range(count))
    (scratch / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
    with contextlib.ExitStack() as stack:
        switch = _hold(stack, "unshare", "--net", "sh", "-c", "echo; exec sleep infinity")
        _in_network(switch, "ip link add switch up type bridge")
        yield [Host(index, switch, stack, scratch) for index in range(count)]


def launch(hosts, script, directories, ranks=2, *options):
    """`commlens run` on each host. The script is started once there, and makes its ranks."""
    sizes = {"HOSTS": len(hosts), "RANKS": ranks, "MASTER_PORT": 29500}
    return [
        host.start(
            *[cli.COMMLENS, "run", "-o", directory, *options, "--", sys.executable, script],
            env=sizes | {"HOST_INDEX": index},
        )
        for index, (host, directory) in enumerate(zip(hosts, directories, strict=True))
    ]
