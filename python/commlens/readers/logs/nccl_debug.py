"""Parses what NCCL itself prints under NCCL_DEBUG=INFO or WARN, from 2.7 to 2.30.

Each line begins with its host, pid, thread and GPU. The ranks in it are those of one communicator.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from commlens.readers.logs.lines import QUOTED_CHARACTERS, Handlers, Line
from commlens.tables.log import Host, Network, NetworkError, Path, UnfinishedSetUp

_HEAD = re.compile(
    r"(?<![\w.-])([\w.-]{1,255}):(\d{1,10}):\d+ \[(-?\d{1,4})\] (?:\S+ (?:\(\S+\) )?)?$"
)
_NEXT_HEAD = re.compile(r":\d+:\d+ \[-?\d+\] |\[rank\d+\]:")
_HEAD_CHARACTERS = 400  # a host's name, and the file and function of a warning
_HEADS_REMEMBERED = 2**14  # all lines of a thread begin alike, unless they have a time
_COMMUNICATOR = re.compile(r"rank (\d{1,7}) n[rR]anks (\d{1,7}) (?:nNodes (\d{1,7}) )?")
_SET_UP = re.compile(r"commId (0x\w+) - Init (START|COMPLETE)")
_RING = re.compile(r"INFO Channel (\d{1,3})/\d{2,3} :((?: +\d{1,7})+)\s*$")
_LINK = re.compile(
    r"INFO Channel [\d/]+ : (\d{1,7})\[\w+\] -> (\d{1,7})\[\w+\] (\[receive\] |\[send\] )?"
    r"via (direct shared memory|P2P/[\w/ ]{1,60}|SHM[\w/]{1,60}|NET/[\w ./-]{1,60}?/\d+\S{0,60})"
)
_SETTINGS = "NCCL_(?:IB_DISABLE|IB_HCA|NET|NET_GDR_LEVEL|P2P_DISABLE|P2P_LEVEL)"
# A transfer that failed, or a port that went down. A closed socket only says that a peer ended.
_NETWORK_ERROR = re.compile(
    r"Got completion (?:from peer ([\w.:-]+)\S* )?with|async fatal event|event ?: port error"
    r"|onnect to ([\w.:-]+)\S* failed : (?:No route to host|Network is unreachable)"
)
_FLUSHED = re.compile(r"(?:error |status=|_ERR\()5\b")  # only because an earlier transfer failed
_MOST_ERRORS = 2**12  # each connection reports one, and far fewer show which hosts they share


class _Process(NamedTuple):
    """A process and one of its GPUs. Most processes have only one."""

    host: str
    pid: int
    gpu: int


class NcclDebugParser:
    """Collects how NCCL connected the job. `finish` then works out each process's global rank."""

    def __init__(self) -> None:
        handlers: dict[str, Callable[[_Process, str], None]] = {
            "INFO Channel ": self._channel,
            r"INFO (?:\[Rank \d+\] )?(?:ncclComm[A-Za-z_]+ )?comm 0x": self._communicator,
            "INFO Using network ": self._network,
            "INFO NET/IB : No device found": self._no_infiniband,
            f"INFO {_SETTINGS} set by environment to ": self._setting,
            "INFO [NR]CCL version ": self._version,
            "WARN ": self._warning,
        }
        self.handlers: Handlers = {
            f"NCCL {key}": self._with_process(handle) for key, handle in handlers.items()
        }
        self._process_of = functools.lru_cache(_HEADS_REMEMBERED)(self._find_process)
        self._most_nodes = 0  # of any communicator, which NCCL prints from 2.21 on
        self._hosts: dict[str, Host] = defaultdict(Host)
        self._hosts_by_pid: dict[int, set[str]] = defaultdict(set)
        self._places: dict[_Process, tuple[int, int]] = {}  # its largest communicator's size, rank
        self._links: dict[tuple[_Process, bool], dict[tuple[int, int], str]] = defaultdict(dict)
        self._rings: dict[tuple[int, int], tuple[int, ...]] = {}  # by length and channel
        self._errors: dict[tuple[_Process, str | None], str] = {}
        self._setting_up: dict[str, tuple[int, set[int]]] = {}
        self._set_up: set[str] = set()

    def finish(self) -> Network:
        network = Network()
        network.hosts = dict(self._hosts)
        # NVLink can make several hosts one node, and replicas of a server may share no traffic.
        network.spans_hosts = (self._most_nodes or len(network.hosts)) > 1
        network.size = max((size for size, _ in self._places.values()), default=0)
        ranks = self._global_ranks(network.size)
        for process, rank in ranks.items():
            network.rank_hosts[rank], network.rank_pids[rank] = process.host, process.pid
        for (process, receives), links in self._links.items():
            own = ranks.get(process)
            network.transports |= {
                ends: way for ends, way in links.items() if ends[receives] == own
            }
        network.rings = {
            channel: ring
            for (size, channel), ring in sorted(self._rings.items())
            if size == network.size and ranks
        }
        network.errors = [
            NetworkError(process.host, ranks.get(process), peer, text)
            for (process, peer), text in self._errors.items()
        ]
        for name, (size, began) in self._setting_up.items():
            if size == network.size and ranks:
                is_done = name in self._set_up or network.rings or network.transports
                network.unfinished = (
                    None if is_done else UnfinishedSetUp(size, tuple(sorted(began)))
                )
        return network

    def _global_ranks(self, size: int) -> dict[_Process, int]:
        """Empty if two hosts have one rank: the largest communicators are then only subgroups."""
        # Of two processes that had one place on a host, the later is of a restart.
        newest = {
            (process.host, rank): process
            for process, (own_size, rank) in self._places.items()
            if own_size == size
        }
        ranks = {process: rank for (_, rank), process in newest.items()}
        return ranks if len(set(ranks.values())) == len(ranks) else {}

    def _with_process(self, handle: Callable[[_Process, str], None]) -> Callable[[Line], None]:
        def handle_if_known(line: Line) -> None:
            before = line.before[-_HEAD_CHARACTERS:]
            if not (process := self._process_of(before)):
                return
            text = line.rest.removeprefix("NCCL ")
            if not _NEXT_HEAD.search(text):  # or else it is not known where this line ends
                handle(process, text)

        return handle_if_known

    def _find_process(self, before: str) -> _Process | None:
        if not (head := _HEAD.search(before)):
            return None
        # Another process's unfinished line may run into the host's name.
        known = self._hosts_by_pid[pid := int(head[2])]
        if (host := head[1]) not in known:
            ends = [host[start:] for start in range(len(host))]
            known.add(host := next(filter(known.__contains__, ends), host))
        return _Process(host, pid, int(head[3]))

    def _communicator(self, process: _Process, text: str) -> None:
        if not (found := _COMMUNICATOR.search(text)):
            return
        rank, size, nodes = map(int, found.groups("0"))
        if process.host not in self._hosts:
            self._hosts[process.host] = Host()
        self._most_nodes = max(self._most_nodes, nodes)
        if self._places.get(process, (0, 0))[0] < size > rank:
            self._places[process] = size, rank
        if set_up := _SET_UP.search(text):
            self._setting_up.setdefault(set_up[1], (size, set()))[1].add(rank)
            if set_up[2] == "COMPLETE":
                self._set_up.add(set_up[1])

    def _channel(self, process: _Process, text: str) -> None:
        if link := _LINK.match(text):
            transport = link[4].strip()
            self._hosts[process.host].paths.add(_path_of(transport))
            own = self._links[process, link[3] == "[receive] "]
            own.setdefault((int(link[1]), int(link[2])), transport)
        elif found := _RING.match(text):
            ring = tuple(map(int, found[2].split()))
            if sorted(ring) == list(range(len(ring))):  # NCCL cuts a long one short
                self._rings.setdefault((len(ring), int(found[1])), ring)

    def _network(self, process: _Process, text: str) -> None:
        if name := re.search(r"Using network ([A-Za-z][\w .-]{0,60}?)\W*$", text):
            self._hosts[process.host].networks.add(name[1])

    def _no_infiniband(self, process: _Process, _: str) -> None:
        self._hosts[process.host].lacks_infiniband = True

    def _setting(self, process: _Process, text: str) -> None:
        if found := re.search(r"(NCCL_\w+) set by environment to (\S{1,200}?)\.?\s*$", text):
            self._hosts[process.host].settings[found[1]] = found[2]

    def _version(self, process: _Process, text: str) -> None:
        if found := re.search(r"version (\d{1,3}\.\d{1,3}\.\d{1,3})[+-]", text):
            self._hosts[process.host].versions.add(found[1])

    def _warning(self, process: _Process, text: str) -> None:
        error = _NETWORK_ERROR.search(text)
        if error and not _FLUSHED.search(text) and len(self._errors) < _MOST_ERRORS:
            quoted = text.removeprefix("WARN ")[:QUOTED_CHARACTERS].strip()
            self._errors.setdefault((process, error[1] or error[2]), quoted)


def _path_of(transport: str) -> Path:
    if transport.startswith("P2P"):
        return Path.DIRECT
    if not transport.startswith("NET"):
        return Path.HOST_MEMORY
    if transport.startswith("NET/Socket"):
        return Path.SOCKETS
    return Path.GPU_DIRECT_RDMA if "GDRDMA" in transport else Path.STAGED_RDMA
