"""Simulates a training job whose truth is known, and writes its records with the real writer.

The ranks form a grid of pipeline stages, data-parallel replicas and tensor-parallel shards. A step
is a GPipe schedule. Each layer ends in a tensor-parallel all-reduce, a stage's experts are spread
over its replicas, and DDP's buckets overlap the last backward pass.
"""

from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from support import native

BYTES_PER_S = 1e10
LATENCY_S = 20e-6
ACTIVATION_BYTES, BUCKET_BYTES, TOKEN_BYTES = 2**21, 2**23, 2**20
BUCKETS = 3


@dataclass(frozen=True)
class Slow:
    """In its data loader, or with `spread` in all that it computes."""

    rank: int
    delay_s: float  # per step
    steps: range | tuple[int, ...] | None = None
    spread: bool = False


@dataclass(frozen=True)
class Job:
    pp: int = 1
    dp: int = 4
    tp: int = 1
    experts: bool = False
    microbatches: int = 1
    layers: int = 2
    steps: int = 20
    compute_s: float = 0.1  # per rank and step
    jitter: float = 0.02  # of each piece of work
    hiccups: float = 0  # the share of pieces that take half as long again
    marks_steps: bool = True
    optimizer: bool = False
    ranks_per_host: int = 8
    max_offset_s: float = 0
    max_drift: float = 0
    slow: tuple[Slow, ...] = ()
    pauses: tuple[Slow, ...] = ()
    stage_work: tuple[float, ...] | None = None  # a factor by stage
    lengths: float = 0  # the spread of a microbatch's work, on a logarithmic scale
    evened: bool = False  # the replicas share each microbatch's work equally
    slow_tp_group: int | None = None  # a rank of the group whose transfers are slow
    slow_link: int | None = None  # a host whose transfers with others are
    link_factor: float = 20
    transfer_factor: float = 1  # of all other transfers; at 0 they are instant
    seed: int = 0

    @property
    def size(self):
        return self.pp * self.dp * self.tp


@dataclass
class Truth:
    job: Job
    events: list = field(default_factory=list)  # an op's fields, most of them arrays by rank
    step_ends_s: list = field(default_factory=list)
    offsets_s: np.ndarray = None  # by rank, at time 0
    drifts: np.ndarray = None

    @property
    def step_s(self):
        return float(np.diff(self.step_ends_s, axis=0).mean())

    def offset_s(self, rank):
        """In the middle of the run."""
        offsets_s = self.offsets_s + self.drifts * self.step_ends_s[-1].max() / 2
        return offsets_s[rank] - offsets_s[0]

    def local_ns(self, ranks, true_s):
        local_s = 1000 + self.offsets_s[ranks] + true_s * (1 + self.drifts[ranks])
        return (local_s * 1e9).astype(np.int64)


class _Simulation:
    def __init__(self, job):
        self.job, self.truth = job, Truth(job)
        self.random = np.random.default_rng(job.seed)
        self.grid = np.arange(job.size).reshape(job.pp, job.dp, job.tp)
        self.now = self.random.uniform(0, 0.5, self.grid.shape)  # ranks start unevenly
        self.seqs = {}
        self.step = 0
        hosts = np.arange(job.size) // job.ranks_per_host
        self.hosts = hosts.reshape(self.grid.shape)
        self.length = 1
        self.draw_lengths = np.random.default_rng([job.seed, 1])
        self.truth.offsets_s = self.random.uniform(-1, 1, job.size)[hosts] * job.max_offset_s
        self.truth.drifts = self.random.uniform(-1, 1, job.size)[hosts] * job.max_drift

    def delays_s(self, *, spread):
        delays_s = np.zeros(self.job.size)
        for slow in self.job.slow + self.job.pauses:
            if slow.spread == spread and (slow.steps is None or self.step in slow.steps):
                delays_s[slow.rank] += slow.delay_s
        return delays_s.reshape(self.grid.shape)

    def compute(self, stage, share):
        shape = self.now[stage].shape
        noise = self.random.lognormal(0, self.job.jitter, shape)
        noise += 0.5 * (self.random.random(shape) < self.job.hiccups)
        noise *= self.length * (self.job.stage_work[stage] if self.job.stage_work else 1)
        self.now[stage] += share * (self.job.compute_s * noise + self.delays_s(spread=True)[stage])

    def log(self, op, stage, group, axis, size_bytes, line, start, end, **fields):
        key = (group, stage, op if axis is None else None, fields.get("peer_stage"))
        self.seqs[key] = self.seqs.get(key, 0) + 1
        self.truth.events.append(
            fields
            | {"op": op, "stage": stage, "group": group, "axis": axis, "bytes": size_bytes}
            | {"site": f"train.py:{line}", "start": start.copy(), "end": end.copy()}
            | {"seq": self.seqs[key], "sequence_key": key, "step": self.step}
        )

    def ends(self, begun, size_bytes, slowdown=1):
        factor = slowdown + (self.job.transfer_factor - 1)
        transfer_s = (LATENCY_S + size_bytes / BYTES_PER_S) * factor
        return begun + transfer_s * self.random.uniform(1, 1.05, self.now[0].shape)

    def slowdown(self, hosts, axis, in_slow_group=False):
        crosses = np.ptp(hosts, axis, keepdims=True) > 0
        on_slow_link = crosses & (hosts == self.job.slow_link).any(axis, keepdims=True)
        return np.where(on_slow_link | in_slow_group, self.job.link_factor, 1)

    def collective(self, op, stage, group, axis, size_bytes, line):
        start = self.now[stage]
        if start.shape[axis] > 1:
            in_slow = (self.grid[stage] == self.job.slow_tp_group).any(axis, keepdims=True)
            slowdown = self.slowdown(self.hosts[stage], axis, in_slow & (group == "tp"))
            end = self.ends(start.max(axis, keepdims=True), size_bytes, slowdown)
            self.log(op, stage, group, axis, size_bytes, line, start, end)
            self.now[stage] = end

    def send(self, stage, to):
        """An isend, as pipelines make. Returns what `recv` needs."""
        self.truth.events.append(None)  # its end isn't known yet
        return stage, to, self.now[stage].copy(), len(self.truth.events) - 1

    def recv(self, sent):
        sender, stage, sent_s, index = sent
        start = self.now[stage]
        [slowdown] = self.slowdown(self.hosts[[sender, stage]], 0)
        end = self.ends(np.maximum(start, sent_s), ACTIVATION_BYTES, slowdown)
        options = {"peer_stage": stage, "async_op": True}
        self.log("send", sender, "pp", None, ACTIVATION_BYTES, 50, sent_s, end, **options)
        self.truth.events[index] = self.truth.events.pop()
        self.log("recv", stage, "pp", None, ACTIVATION_BYTES, 51, start, end, peer_stage=sender)
        self.now[stage] = end

    def stage_pass(self, stage, share, line, *, with_buckets=False):
        job = self.job
        for _ in range(job.layers):
            self.compute(stage, share / job.layers / (1 + with_buckets))
            self.collective("all_reduce", stage, "tp", 1, ACTIVATION_BYTES, line)
            if job.experts:
                self.collective("all_to_all", stage, "ep", 0, TOKEN_BYTES, line + 1)
        done = np.zeros_like(self.now[stage])
        for bucket in range(BUCKETS * with_buckets):
            self.compute(stage, share / BUCKETS / 2)
            if job.dp > 1:
                start, size_bytes = self.now[stage], BUCKET_BYTES + bucket
                ready = np.maximum(start, done).max(0, keepdims=True)
                done = self.ends(ready, size_bytes, self.slowdown(self.hosts[stage], 0))
                options = {"async_op": True, "future_taken": True}
                self.log("all_reduce", stage, "dp", 0, size_bytes, 40, start, done, **options)
        return done

    def run_step(self):
        job = self.job
        self.now += self.delays_s(spread=False)
        buckets_done = np.zeros_like(self.now)
        lengths = self.draw_lengths.lognormal(0, job.lengths, (job.microbatches, job.dp, 1))
        lengths = lengths.mean(1, keepdims=True) if job.evened else lengths
        for backward, stages in enumerate((range(job.pp), range(job.pp)[::-1])):
            share = (1 + backward) / 3 / job.microbatches
            for microbatch in range(job.microbatches):
                last, sent = bool(backward) and microbatch == job.microbatches - 1, None
                self.length = lengths[microbatch]
                for stage in stages:
                    if sent:
                        self.recv(sent)
                    buckets_done[stage] = self.stage_pass(
                        stage, share, 20 + 10 * backward, with_buckets=last
                    )
                    sent = self.send(stage, stage + stages.step) if stage != stages[-1] else None
        self.now = np.maximum(self.now, buckets_done) + 1e-4
        self.truth.step_ends_s.append(self.now.ravel().copy())
        self.now += 1e-4
        self.step += 1


def simulate(job):
    simulation = _Simulation(job)
    for _ in range(job.steps):
        simulation.run_step()
    return simulation.truth


def simulate_change(job, step, changed):
    """From `step` on it is the `changed` job, which has the same ranks and ops."""
    simulation = _Simulation(job)
    for number in range(job.steps):
        simulation.job = job if number < step else changed
        simulation.run_step()
    return simulation.truth


class _RankSteps:
    """Writes one rank's steps. Past the last that was simulated, they begin again."""

    def __init__(self, truth, stage, place):
        self._truth, self._stage, job = truth, stage, truth.job
        grid = np.arange(job.size).reshape(job.pp, job.dp, job.tp)
        self.rank, self._place = int(grid[stage.number][place]), place
        members = {"tp": grid[stage.number, place[0]], "pp": grid[:, place[0], place[1]]}
        members |= dict.fromkeys(["dp", "ep"], grid[stage.number, :, place[1]])
        self._members = {name: np.ascontiguousarray(ranks) for name, ranks in members.items()}
        self._table = table = stage.table.copy()
        for name, ranks in self._members.items():
            table["members"][stage.groups == name] = ranks.ctypes.data
            table["size"][stage.groups == name] = len(ranks)
        table["rank"] = self.rank
        table["peer"] = np.where(stage.peers >= 0, self._members["pp"][stage.peers], -1)
        host = f"host-{self.rank // job.ranks_per_host}"
        self.identity = {"rank": self.rank, "world_size": job.size, "host": host}
        self.identity |= {
            "boot_id": host if job.max_offset_s else "one clock",
            "limit_bytes": 2**26,
        }
        self._repeat = None

    def write(self, writer, step):
        job, bounds = self._truth.job, self._stage.bounds
        repeat, within = divmod(step, job.steps)
        if repeat != self._repeat:
            self._begin(repeat)
        writer.run_table(self._table[bounds[within] : bounds[within + 1]])
        if job.optimizer:
            writer.optimizer_step(step + 1, self._ends_ns[within])
        if job.marks_steps:
            writer.step(step + 1, self._ends_ns[within])

    def _begin(self, repeat):
        truth, stage, table, self._repeat = self._truth, self._stage, self._table, repeat
        later_s, own = repeat * (stage.step_ends_s[-1].max() + 1e-3), (slice(None), *self._place)
        table["launch_ns"] = truth.local_ns(self.rank, stage.starts_s[own] + later_s)
        table["end_ns"] = truth.local_ns(self.rank, stage.ends_s[own] + later_s)
        table["seq"] = stage.table["seq"] + repeat * stage.per_repeat
        table["step"] = stage.table["step"] + repeat * truth.job.steps
        self._ends_ns = truth.local_ns(
            self.rank, stage.step_ends_s[:, self.rank] + later_s
        ).tolist()


def ranks_of(truth):
    job, step_ends_s = truth.job, np.array(truth.step_ends_s)
    for number in range(job.pp):
        events = [event for event in truth.events if event["stage"] == number]
        table, counts = (
            native.launch_table(events),
            Counter(event["sequence_key"] for event in events),
        )
        stage = SimpleNamespace(
            number=number,
            table=table,
            step_ends_s=step_ends_s,
            starts_s=np.array([event["start"] for event in events]),
            ends_s=np.array([event["end"] for event in events]),
            peers=np.array([event.get("peer_stage", -1) for event in events]),
            groups=np.array([event["group"] for event in events]),
            per_repeat=np.array([counts[event["sequence_key"]] for event in events]),
            bounds=table["step"].searchsorted(np.arange(job.steps + 1)),
        )
        yield from (_RankSteps(truth, stage, place) for place in np.ndindex(job.dp, job.tp))


def write(truth, writers, directory, repeats=1, **options):
    """The job's steps come `repeats` times, for a run that is too long to simulate."""
    for rank in ranks_of(truth):
        with writers.open(directory, **(rank.identity | options)) as writer:
            for step in range(repeats * truth.job.steps):
                rank.write(writer, step)
