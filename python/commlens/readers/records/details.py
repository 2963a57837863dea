"""Fetches what a record holds beside its events, when an analysis asks for it."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from commlens.readers.records.steps import read_phases, read_summaries
from commlens.record.image import without_events
from commlens.record.layout import Image
from commlens.record.samples import Samples, samples_of
from commlens.record.set_up import SetUpCall, find_new_group
from commlens.tables.schemas import PHASE_SCHEMA


@dataclass(frozen=True)
class RecordDetails:
    """Its methods are one process's readers in `Tables`. They can be pickled for a worker."""

    rank: int
    read_image: Callable[[], Image]
    has_phases: bool

    def phases(self) -> pl.DataFrame:
        if not self.has_phases:
            return pl.DataFrame(schema=PHASE_SCHEMA)
        return read_phases(self.rank, self.read_image())

    def summaries(self) -> pl.DataFrame:
        return read_summaries(self.rank, self.read_image())

    def samples(self) -> Samples:
        return samples_of(without_events(self.read_image()))  # they hold on to the image

    def new_group(self, place: int) -> SetUpCall | None:
        return find_new_group(self.read_image(), place)
