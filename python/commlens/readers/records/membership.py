"""Cuts the record of a process that is in several worlds down to its part in one of them."""

import dataclasses

import msgspec
import numpy as np

from commlens.record import layout
from commlens.record.decoding import Record
from commlens.record.launches import sound_events
from commlens.record.set_up import SetUp
from commlens.tables.process import Elsewhere


def part_in(record: Record, joined_as: str | None) -> tuple[Record, Elsewhere]:
    """`joined_as` is None for the process's own world, which alone has its steps and phases."""
    header, (events, _, legend) = record.header, record.piece
    is_ours = np.array([call.group.world == joined_as for call in record.calls], np.bool_)
    others = sound_events(events, legend.call_cells[~is_ours])[-1:]
    is_last = len(others) > 0 and bool(others[0, 0] == events[-1, 0])
    elsewhere = Elsewhere(
        launch_ns=int(others[0, 1]) if len(others) else None,
        is_waiting=is_last and bool(layout.STATUS.of(others[:, 0])[0] == layout.PENDING),
    )
    legend = legend._replace(call_cells=legend.call_cells[is_ours])
    ours = sound_events(events, legend.call_cells)
    groups = [each for each in record.groups if each.world == joined_as]
    ids = {each.id for each in groups}
    record = dataclasses.replace(
        record,
        header=msgspec.structs.replace(header, events=header.events - len(events) + len(ours)),
        piece=record.piece._replace(events=ours, legend=legend),
        calls=[call for call in record.calls if call.group.world == joined_as],
        groups=groups,
        totals=[each for each in record.totals if each["group_id"] in ids],
    )
    world = next((each for each in header.joined if each.name == joined_as), None)
    if world is None:
        return record, elsewhere
    header = msgspec.structs.replace(
        record.header, rank=world.rank, world_size=world.size, rendezvous=world.rendezvous, steps=0
    )
    return dataclasses.replace(
        record,
        header=header,
        piece=record.piece._replace(legend=legend._replace(process=world.rank, has_steps=False)),
        totals=[each | {"process": world.rank} for each in record.totals],
        set_up=SetUp(),
        steps=record.steps[:0],
        step_ends_ns=record.step_ends_ns[:0],
        ranges=record.ranges[:0],
        incidents=(),
    ), elsewhere
