"""Follows a script on one rank."""

import contextlib
import math
import time
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

import commlens
from commlens.workloads.options import ReplayOptions
from commlens.workloads.script import Action, Call, ReplayTimes, Script
from commlens.workloads.world import (
    World,
    all_gather_flat,
    reduce_scatter_flat,
    spin_until,
    unrecorded,
)

_CALL_S = 0.0001  # a recorded gap includes Python's way into and out of an op, which is paid again
_OVERSLEEP_S = 0.001  # by which a sleep may overrun


def run(world: World, task: tuple[Script, ReplayOptions]) -> list[list[ReplayTimes]]:
    """Replays this rank's script, and returns all ranks' times. The warm-up is not recorded."""
    script, options = task
    world.require_memory(script.tensor_bytes)
    player = _Player(world, script, reuse=options.reuse_tensors)
    with unrecorded():
        for _ in range(options.warmup):
            player.play(keep_gaps=False, marks_steps=False)
    replays = []
    with contextlib.ExitStack() as profiling:
        for number in range(options.replays):
            if number not in options.profiled[1:]:  # or the trace would have that op too
                world.line_up()
            if number in options.profiled[:1]:
                profiling.enter_context(commlens.profile(options.profile_directory))
            replays.append(player.play(keep_gaps=options.keep_gaps, marks_steps=True))
            if number == options.profiled.stop - 1:
                profiling.close()
    return world.gather(replays)


class _Player:
    def __init__(self, world: World, script: Script, *, reuse: bool) -> None:
        self._world, self._actions, self._reuse = world, script.actions, reuse
        self._groups = [
            None if members is None else dist.new_group(members, group_desc=label)
            for label, members in script.groups
        ]
        self._spare: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._buffers: dict[int, list[torch.Tensor]] = {}  # by event, like the next
        self._works: dict[int, list[Any]] = {}
        self._batch: list[tuple[int, dist.P2POp]] = []
        if world.device.type == "cuda":  # NCCL's first op on a group must be of all its ranks
            with unrecorded():
                for group in self._groups:
                    dist.all_reduce(torch.zeros(1, device=world.device), group=group)

    def play(self, *, keep_gaps: bool, marks_steps: bool) -> ReplayTimes:
        began_s = free_s = time.monotonic()
        gaps_s, step_ends_s = 0.0, []
        for action in self._actions:
            tensors = self._take_tensors(action) if action.call else None
            if keep_gaps and action.gap_s > 0:
                gaps_s += action.gap_s
                _pause_until(free_s + action.gap_s - _CALL_S)
            if action.call and tensors:
                region = action.call.region
                with commlens.region(region) if region else contextlib.nullcontext():
                    self._issue(action, action.call, *tensors)
            else:
                self._send_batch()
            if action.kind in ("run", "wait"):
                self._finish(action.number)
                if keep_gaps and self._world.device.type == "cuda":
                    torch.cuda.current_stream().synchronize()
            elif action.kind == "step":
                step_ends_s.append(time.monotonic() - began_s)
                if marks_steps:
                    commlens.step()
            free_s = time.monotonic()
        self._world.synchronize()
        return ReplayTimes(time.monotonic() - began_s, gaps_s, step_ends_s)

    def _take_tensors(self, action: Action) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        call = action.call
        assert call is not None
        buffers = self._buffers[action.number] = [
            self._spare[buffer_bytes].pop()
            if self._spare[buffer_bytes]
            else torch.zeros(buffer_bytes, dtype=torch.uint8, device=self._world.device)
            for buffer_bytes in call.buffers_bytes
        ]
        dtype = getattr(torch, call.dtype)
        tensors = [
            buffer[: math.prod(shape) * call.item_bytes].view(dtype).view(shape)
            for buffer, shape in zip(buffers, call.inputs + call.outputs, strict=True)
        ]
        return tensors[: len(call.inputs)], tensors[len(call.inputs) :]

    def _issue(self, action: Action, call: Call, given: list[Any], taken: list[Any]) -> None:
        group, is_async = self._groups[call.group], action.kind == "launch"
        self._works[action.number] = []
        if call.op in ("send", "recv") and is_async and self._world.device.type == "cuda":
            # NCCL runs a pair's messages in turn unless they are batched, and that can deadlock.
            if self._batch and self._batch[0][1].group is not (group or dist.group.WORLD):
                self._send_batch()
            message = dist.P2POp(
                getattr(dist, f"i{call.op}"), given[0], call.other, group or dist.group.WORLD
            )
            self._batch.append((action.number, message))
            return
        self._send_batch()
        if call.op in ("send", "recv"):
            work = getattr(dist, "i" * is_async + call.op)(given[0], call.other, group, call.tag)
        else:
            work = _collective(call, given, taken, {"group": group, "async_op": is_async})
        if is_async:
            self._works[action.number].append(work)

    def _send_batch(self) -> None:
        if self._batch:
            works = dist.batch_isend_irecv([message for _, message in self._batch])
            self._works |= {number: works for number, _ in self._batch}
            self._batch = []

    def _finish(self, number: int) -> None:
        for work in self._works.pop(number):
            work.wait()
        for buffer in self._buffers.pop(number):
            if self._reuse:
                self._spare[len(buffer)].append(buffer)


def _pause_until(end_s: float) -> None:
    """A core that has gone idle wakes late, so the last part is spent spinning."""
    if (sleep_s := end_s - _OVERSLEEP_S - time.monotonic()) > 0:
        time.sleep(sleep_s)
    spin_until(end_s)


def _collective(call: Call, given: list[Any], taken: list[Any], how: dict[str, Any]) -> Any:
    reducing = how | {"op": getattr(dist.ReduceOp, call.reduce_op.upper())}
    match call.op, call.listed:
        case "all_reduce", _ if len(given) > 1:
            options = dist.AllreduceCoalescedOptions()
            options.reduceOp, options.asyncOp = reducing["op"], how["async_op"]
            group: Any = how["group"] or dist.group.WORLD
            work = group.allreduce_coalesced(given, options)
            return work if how["async_op"] else work and work.wait()
        case "all_reduce", _:
            return dist.all_reduce(given[0], **reducing)
        case "broadcast", _:
            return dist.broadcast(given[0], call.other, **how)
        case "reduce", _:
            return dist.reduce(given[0], call.other, **reducing)
        case "all_gather", True:
            return dist.all_gather(taken, given[0], **how)
        case "all_gather", False:
            return all_gather_flat(taken[0], given[0], **how)
        case "reduce_scatter", True:
            return dist.reduce_scatter(taken[0], given, **reducing)
        case "reduce_scatter", False:
            return reduce_scatter_flat(taken[0], given[0], **reducing)
        case "all_to_all", True:
            return dist.all_to_all(taken, given, **how)
        case "all_to_all", False:
            return dist.all_to_all_single(
                taken[0], given[0], call.output_splits, call.input_splits, **how
            )
        case "gather", _:
            return dist.gather(given[0], taken or None, call.other, **how)
        case "scatter", _:
            return dist.scatter(taken[0], given or None, call.other, **how)
    return dist.barrier(**how)
