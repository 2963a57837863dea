"""Real Gloo jobs that are checked while they run, or after they were killed."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import torch.distributed as dist

import commlens
from support.ranks import start_job, wait_until

STUCK_S = 0.4
FOR_EVER_S = 600


class Job:
    def __init__(self, directory, processes, results):
        self.directory, self.processes, self.results = directory, processes, results

    def findings(self, stuck_after_s=STUCK_S):
        with contextlib.suppress(commlens.InputError):
            run = commlens.load(self.directory)
            return run.check(stuck_after_s).findings
        return ()

    def finding(self, condition=lambda finding: True):
        """The only one, once the job has settled."""
        [finding] = wait_until(
            lambda: (found := self.findings()) and all(map(condition, found)) and found, 30
        )
        return finding

    def kill(self, ranks=range(3), sent=signal.SIGKILL):
        alive = [self.processes[rank] for rank in ranks if self.processes[rank].is_alive()]
        for process in alive:
            os.kill(process.pid, signal.SIGSTOP)  # so that none sees another go
        for process in alive:
            os.kill(process.pid, sent)
            os.kill(process.pid, signal.SIGCONT)
        for process in alive:
            process.join()


def assert_steps_are_the_reports(check, directory):
    """Each op that a finding gives a step for is in that step in the report's own table."""
    from commlens.analysis.event_table import event_table, in_one_window
    from commlens.readers.sources import read_tables

    places = [
        p for f in check.findings for p in (*f.sides, *f.waits, *f.last) if p.step is not None
    ]
    if places:
        analysis = in_one_window(read_tables([directory], None))
        events = event_table(analysis, analysis.timeline())
    for place in places:
        same = events.filter(rank=place.ranks[0], op=place.op, group=place.group, seq=place.seq)
        assert place.step in same["step"].to_list(), place
    return len(places)


@contextlib.contextmanager
def started(directory, program, size=3, warm_up=True, join=True, **env):
    """Yields once every rank has begun `program`. On busy cores a rank can take longer than
    `STUCK_S` to get that far, which is a finding too, but not the one that a test is after."""

    def as_a_script(rank):
        if warm_up and join:
            dist.barrier()
        Path(begun, str(rank)).touch()
        try:
            program(rank)
        except RuntimeError:
            os._exit(1)

    with (
        tempfile.TemporaryDirectory() as begun,
        start_job(as_a_script, size, {"COMMLENS_DIR": directory, **env}, join=join) as running,
    ):
        job = Job(directory, *running)
        try:
            wait_until(lambda: len(os.listdir(begun)) == size)
            yield job
        finally:
            job.kill(range(size))
