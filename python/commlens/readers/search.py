"""Sorts the files at some paths by their format, and says which of them it passes over."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from commlens.errors import InputError, nothing_usable, unusable
from commlens.readers.archives import Unpacker, has_archive_name, is_archive
from commlens.readers.files import naming, plain_name
from commlens.readers.folders import levels_of, without_wrapping
from commlens.readers.protocol import Candidate, Reader, UnsupportedError
from commlens.readers.records import RecordReader
from commlens.readers.unsupported import refuse_unsupported
from commlens.record import layout
from commlens.wording import plural

# Such a file was probably meant as input, so the user is told if it can't be looked into.
_INPUT_SUFFIXES = (layout.SUFFIX, ".json", ".gz", ".bz2", ".xz", ".zst")
_NUMBER = re.compile(r"[0-9a-f]*\d[0-9a-f]*")  # a rank, a pid, a time or an id


class Search:
    """The files at some paths, by format. Without an unpacker it leaves archives closed."""

    def __init__(
        self, paths: Iterable[Path], readers: Sequence[Reader], unpacker: Unpacker | None
    ) -> None:
        self._given, self._readers, self._unpacker = dict.fromkeys(paths), readers, unpacker
        self.found: dict[Reader, dict[Path, None]] = defaultdict(dict)
        self.closed_archives: list[Path] = []
        self._problems: dict[Path, str] = {}  # of files that were probably meant as input
        self._strays: dict[Path, str | None] = {}  # the others, with any fault that is known
        self._unsupported: list[str] = []
        for path in self._given:
            try:
                self._add_given(path)
            except OSError as error:
                raise InputError(f"{path} can't be read: {error.strerror}") from error

    @property
    def preferred(self) -> Reader:
        return min(self.found, key=lambda each: (each.is_by_product, self._readers.index(each)))

    def choose(self) -> tuple[Reader, list[Path], list[str]]:
        """Returns the preferred reader, its files, and warnings about those that are left out."""
        warnings = list(self._problems.values())
        if not self.found:
            raise nothing_usable(
                warnings + self._unsupported or [*map(self._nothing_in, self._given)]
            )
        chosen = self.preferred
        warnings += self._about_strays(chosen)
        for other, files in self.found.items():
            if other is chosen or other.is_by_product:
                continue
            warnings.append(
                f"{plural(len(files), other.name)} left out, such as {next(iter(files))}: "
                "name those files to read them instead"
            )
        if chosen.is_by_product:  # what the user really meant may be among these
            warnings += [each for each in self._unsupported[:1] if each not in warnings]
        return chosen, list(self.found[chosen]), warnings

    def beside(self, reader: Reader) -> list[Candidate]:
        """Returns the files of a by-product's format, if they give way to another format."""
        files = () if reader is self.preferred else self.found.get(reader, ())
        return [Candidate(path, path in self._given) for path in files]

    def _about_strays(self, reader: Reader) -> Iterator[str]:
        """A file that is named like those that are read, but for its numbers, is another rank's."""
        files = self.found[reader]
        patterns = {_NUMBER.sub("0", plain_name(path)) for path in files}
        closed = {path for path in self.closed_archives if self._unpacker} - self._given.keys()
        for path in (*self._strays, *sorted(closed)):
            names = (path.name, path.stem, Path(path.stem).stem)  # packing adds a suffix or two
            if any(path.with_name(name) in files for name in names if name != path.name):
                continue  # it is a copy or a checksum of a file that is read
            if path in closed:
                yield unusable(path, "it is an archive beside other input; name it to have it read")
            elif patterns.intersection(_NUMBER.sub("0", name) for name in names):
                yield self._strays[path] or unusable(path, f"it is no {reader.name}")

    def _add_given(self, path: Path) -> None:
        if path.is_file():
            self._add_file(path, nesting=0, is_named=True)
        elif not path.is_dir():
            cause = "is not a file or directory" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}")
        elif not self._add_directory(path, nesting=0) and not self._can_say_why():
            raise InputError(self._nothing_in(path))

    def _can_say_why(self) -> bool:
        """Whether there is more to say of a search that found nothing than just that."""
        return bool(self._problems or self._unsupported or self.closed_archives)

    def _add_directory(self, top: Path, nesting: int) -> set[Reader]:
        """Returns the formats that it found. Archives count only where nothing better lies."""
        readers: set[Reader] = set()
        archives = []
        for depth, level in enumerate(levels_of(top)):
            for path in level:
                if has_archive_name(path):
                    archives.append(path)
                else:
                    readers |= self._add_file(path, nesting)
            if depth == 0 and any(reader.owns_directory for reader in readers):
                break
        if not all(reader.is_by_product for reader in readers):
            self.closed_archives += archives
            return readers
        return readers.union(*(self._add_file(path, nesting, is_packed=True) for path in archives))

    def _add_file(
        self, path: Path, nesting: int, *, is_named: bool = False, is_packed: bool = False
    ) -> set[Reader]:
        """Returns the formats that it found: one at most, unless the file is an archive."""
        try:
            with naming(path):
                if (is_named or is_packed) and is_archive(path):
                    return self._add_archive(path, nesting, is_named=is_named)
                return self._add_plain(Candidate(path, is_named))
        except InputError as error:
            is_unsupported = isinstance(error.__cause__, UnsupportedError)
            if is_named or is_packed or (path.suffix in _INPUT_SUFFIXES and not is_unsupported):
                self._problems[path] = str(error)
            else:
                self._strays[path] = str(error)
                self._unsupported += [str(error)] * is_unsupported
        return set()

    def _add_plain(self, file: Candidate) -> set[Reader]:
        if not RecordReader().recognise(file):  # which says itself what is wrong with a record
            refuse_unsupported(file)
        if not (reader := next((each for each in self._readers if each.recognise(file)), None)):
            self._strays[file.path] = None
            return set()
        path = file.path
        if self._unpacker and reader.seeks_in(file):
            path = self._unpacker.inflated(path)
        self.found[reader][path] = None
        return {reader}

    def _add_archive(self, path: Path, nesting: int, *, is_named: bool) -> set[Reader]:
        if not self._unpacker:
            self.closed_archives.append(path)
            return set()
        top, links = self._unpacker.unpack(path, nesting)
        for link in links:
            self._strays[link] = unusable(link, "it is a link or a device in an archive")
        top = without_wrapping(top)
        # To pack one file is to name it, and a log may have any name.
        if is_named and top.is_file():
            return self._add_file(top, nesting + 1, is_named=True)
        readers = self._add_directory(top.parent if top.is_file() else top, nesting + 1)
        if is_named and not readers and not self._can_say_why():
            self._problems[path] = self._nothing_in(path)
        return readers

    def _nothing_in(self, path: Path) -> str:
        *names, last = (reader.name for reader in self._readers if not reader.is_by_product)
        return (
            f"{path} holds no {', '.join(names)} or {last} "
            "(a rank makes its record in init_process_group)"
        )
