"""Drawn healthy jobs on Gloo, followed by the monitor that `commlens run` has."""

import contextlib
import functools
import signal
import time

import pytest

from commlens.errors import InputError
from commlens.monitor.monitor import Monitor
from support import healthy_jobs
from support.healthy_jobs import LONG_S, STUCK_AFTER_S, send_to_all
from support.ranks import start_job

AT_ONCE = 25  # they mostly sleep


class Watched:
    def __init__(self, seed, directory):
        self.seed, self.plan = seed, healthy_jobs.draw(seed)
        self._stack, self._began_s, self._resume_s = contextlib.ExitStack(), None, None
        job = functools.partial(healthy_jobs.play, self.plan)
        env = {"COMMLENS_DIR": directory}
        self._ranks, _ = self._stack.enter_context(start_job(job, self.plan.size, env))
        self._monitor = Monitor(directory, STUCK_AFTER_S, share=0.05, analyses=False)
        self.diagnosed = False

    def goes_on(self):
        """Takes one look, and fails if that would harm the job."""
        with contextlib.suppress(InputError):
            look = self._monitor.look()
            self.diagnosed |= look.check is not None and look.goes_on
            for finding in look.findings:
                # Such a difference is real, though it holds nobody up.
                is_shape = self.plan.has_odd_shape and finding.field == "shape"
                assert finding.suspected or (is_shape and not finding.held_up), (self.seed, finding)
            assert not self._monitor.is_overdue(), (self.seed, look.findings)
            if min(self._monitor.follower.events) > 0:
                self._suspend_or_resume()
        return any(rank.is_alive() for rank in self._ranks)

    def _suspend_or_resume(self):
        now_s, at_s = time.monotonic(), self.plan.suspended_at_s
        pids = [rank.pid for rank in self._ranks if rank.is_alive()]
        self._began_s = self._began_s or now_s
        if at_s is not None and self._resume_s is None and now_s > self._began_s + at_s:
            send_to_all(pids)
            self._resume_s = now_s + LONG_S
        elif self._resume_s and now_s > self._resume_s:
            send_to_all(pids, signal.SIGCONT)

    def close(self):
        self._stack.close()
        return [rank.exitcode for rank in self._ranks]


@pytest.mark.timed
def test_200_in_a_row_get_no_sure_finding_and_are_never_ended(hook_built, tmp_path):
    """One that was never diagnosed while it stood still must pass too, but doesn't count."""
    seeds, running, diagnosed = iter(range(400)), [], 0
    try:
        while diagnosed < 200 or running:
            if diagnosed + len(running) < 200 and len(running) < AT_ONCE:
                seed = next(seeds)
                running.append(Watched(seed, tmp_path / str(seed)))
            for job in [each for each in running if not each.goes_on()]:
                running.remove(job)
                assert job.close() == [0] * job.plan.size, job.seed
                diagnosed += job.diagnosed
            time.sleep(0.1)
    finally:
        for job in running:
            job.close()
