"""Keeps up with which records in a directory are those of the newest attempt of a job."""

import os
from pathlib import Path

from commlens.errors import InputError
from commlens.readers.records.reader import open_records
from commlens.readers.records.worlds import JobRecords, World, split_jobs
from commlens.readers.sources import find_records


class JobDirectory:
    """With a `run_id`, it has only the worlds in which that `commlens run` has a process."""

    def __init__(self, path: Path, run_id: str | None = None) -> None:
        self._path, self._run_id = path, run_id
        self._listing: set[str] = set()
        self._folders: set[Path] = set()
        self.job = JobRecords()
        self.warnings: list[str] = []
        self.attempt = 0  # how many have been followed

    @property
    def worlds(self) -> list[World]:
        return self._own_worlds(self.job)

    def refresh(self, *, forced: bool = False) -> None:
        """Raises `InputError` while there is no job. Unless `forced`, it goes by the listing."""
        if (listing := self._list()) == self._listing and self.job.worlds and not forced:
            return
        paths, warnings = find_records(self._path)
        jobs = split_jobs(open_records(paths, warnings)) if paths else []
        if not (job := next(filter(self._own_worlds, jobs[::-1]), None)):
            raise InputError(f"{self._path} holds no record of a running job")
        ids = {file.header.id for file in job.files}
        stays = (
            any(file.header.id in ids for file in world.records.files.values())
            for world in self.job.worlds
        )
        self.attempt += not (self.job.worlds and all(stays))
        self.job, self.warnings, self._listing = job, warnings, listing
        self._folders = {path.parent for path in paths}

    def _own_worlds(self, job: JobRecords) -> list[World]:
        return [w for w in job.worlds if not self._run_id or self._run_id in w.records.run_ids]

    def _list(self) -> set[str]:
        try:
            folders = {self._path, *self._folders}
            return {
                f"{each}/{name}" for each in folders for name in os.listdir(each) if name[0] != "."
            }
        except OSError:
            return set()
