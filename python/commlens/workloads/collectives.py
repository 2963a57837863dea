"""The ops that `bench` times, each with a way to check its result."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from commlens.workloads.world import World, all_gather_flat, reduce_scatter_flat, unrecorded

# Test data repeats after this many elements: a prime, so that a shifted part shows, and small, so
# that narrow floats hold it.
_PERIOD = 61


class Trial(NamedTuple):
    """One op that is ready to run, with the tensors in which its result is checked."""

    run: Callable[[], object]
    results: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]]  # with what each should be
    after_check: Callable[[], object] = lambda: None

    def count_wrong(self, world: World) -> int:
        """Runs the op once, and counts the wrong elements on all ranks. Narrow floats may round."""
        with unrecorded():
            self.run()
        wrong = 0
        for result, expected in self.results:
            tolerance = 0.05 if result.element_size() < 4 else 0
            wrong += int((~torch.isclose(result, expected(), rtol=tolerance, atol=0)).sum())
        self.after_check()
        return int(sum(world.gather(wrong)))


class Trials:
    """Makes a `Trial` of each op. A method takes the number of elements in the whole array."""

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self._world, self._dtype = world, dtype

    def _of(self, ranks: range | list[int], count: int, first: int = 0) -> torch.Tensor:
        """The sum of what these ranks hold from element `first` on. No two hold the same."""
        places = torch.arange(first, first + _PERIOD)
        period = ((places + 7 * torch.tensor(ranks)[:, None]) % _PERIOD).sum(0)
        return period.to(self._world.device, self._dtype).repeat(count // _PERIOD + 1)[:count]

    def _own(self, count: int) -> torch.Tensor:
        return self._of([self._world.rank], count)

    def _blank(self, count: int) -> torch.Tensor:
        return torch.full([count], -1, dtype=self._dtype, device=self._world.device)

    def _gathered(self, counts: list[int], first: int = 0) -> torch.Tensor:
        return torch.cat([self._of([rank], count, first) for rank, count in enumerate(counts)])

    def all_reduce(self, count: int) -> Trial:
        tensor, everyone = self._own(count), range(self._world.size)
        # Zeros stay finite however often they are summed.
        return Trial(
            lambda: dist.all_reduce(tensor),
            [(tensor, lambda: self._of(everyone, count))],
            tensor.zero_,
        )

    def broadcast(self, count: int) -> Trial:
        tensor = self._own(count)
        return Trial(lambda: dist.broadcast(tensor, 0), [(tensor, lambda: self._of([0], count))])

    def all_gather(self, count: int) -> Trial:
        size = self._world.size
        given, taken = self._own(count // size), self._blank(count)
        return Trial(
            lambda: all_gather_flat(taken, given),
            [(taken, lambda: self._gathered([count // size] * size))],
        )

    def reduce_scatter(self, count: int) -> Trial:
        size, part = self._world.size, count // self._world.size
        given, taken = self._own(count), self._blank(part)

        def expected() -> torch.Tensor:
            return self._of(range(size), part, self._world.rank * part)

        return Trial(lambda: reduce_scatter_flat(taken, given), [(taken, expected)])

    def all_to_all(self, count: int) -> Trial:
        size, part = self._world.size, count // self._world.size
        given, taken = self._own(count), self._blank(count)

        def expected() -> torch.Tensor:
            return self._gathered([part] * size, self._world.rank * part)

        return Trial(lambda: dist.all_to_all_single(taken, given), [(taken, expected)])

    def send_recv(self, count: int) -> Trial:
        """One way, as in a pipeline: from each rank of the first half to one of the second."""
        rank, half = self._world.rank, self._world.size // 2
        tensor = self._own(count)
        if rank < half:
            return Trial(lambda: dist.send(tensor, rank + half), [])
        if rank < 2 * half:
            sent = [rank - half]
            return Trial(
                lambda: dist.recv(tensor, sent[0]), [(tensor, lambda: self._of(sent, count))]
            )
        return Trial(lambda: None, [])

    def exchange(self, count: int, peer: int) -> Trial:
        given, taken = self._own(count), self._blank(count)
        ops = [dist.P2POp(dist.irecv, taken, peer), dist.P2POp(dist.isend, given, peer)]
        return Trial(
            lambda: _wait(dist.batch_isend_irecv(ops)), [(taken, lambda: self._of([peer], count))]
        )

    def grouped_all_gather(self, counts: list[int]) -> Trial:
        rank = self._world.rank
        taken = self._blank(sum(counts))
        shards = taken.split(counts)
        shards[rank].copy_(self._own(counts[rank]))

        def run() -> None:
            _wait([dist.broadcast(shard, root, async_op=True) for root, shard in enumerate(shards)])

        return Trial(run, [(taken, lambda: self._gathered(counts))])

    def grouped_reduce_scatter(self, counts: list[int]) -> Trial:
        rank, size = self._world.rank, self._world.size
        given = self._own(sum(counts))
        shards = given.split(counts)

        def run() -> None:
            _wait([dist.reduce(shard, root, async_op=True) for root, shard in enumerate(shards)])

        def expected() -> torch.Tensor:
            return self._of(range(size), counts[rank], sum(counts[:rank]))

        return Trial(run, [(shards[rank], expected)], given.zero_)


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
