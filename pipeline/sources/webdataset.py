"""WebDataset tars. Members whose paths agree up to the first dot of the file name make one sample."""

import functools
import posixpath
import tarfile
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from pipeline import storage
from pipeline.errors import RowError
from pipeline.media.sniff import kind_of_name
from pipeline.sources.base import READ_FAULTS, Blob, Damage, Reader, Record, is_damage
from pipeline.sources.names import natural_order
from pipeline.sources.sidecars import TEXT_SUFFIXES, add_sidecar
from pipeline.sources.text import decompress, printable

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 20


@dataclass
class _Sample:
    key: str
    start: int
    members: dict[str, tuple[int, int]] = field(default_factory=dict)  # suffix to offset and size
    scattered: bool = False
    doubtful: bool = False  # lies beside damage
    cut: bool = False

    @property
    def place(self) -> int:
        """Headers lie at even offsets, so the low bit can say that a seek will not find every member."""
        return self.start + self.scattered


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # Extended headers are read into memory whole.
        if self.size < 0 or (self.type in b"xgXLK" and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError("an oversized header")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarReader(Reader):
    def records(self, places: Sequence[int] | None = None) -> Generator[Record, None, None]:
        if places is not None and not any(place % 2 for place in places):
            with storage.open_file(self.uri, 4 << 20 if len(places) > 16 else 1 << 18) as file:
                if decompress(file) is file:
                    yield from self._seek_samples(file, places)
                    return
        file, samples, damage = self._index
        lock = threading.Lock()
        wanted = None if places is None else set(places)
        for row, sample in enumerate(samples):
            if (wanted is None or sample.place in wanted) and not sample.cut:
                yield self._record(row, sample, file, lock)
        if damage:
            raise Damage(damage)

    def find_evidence(self) -> dict[str, str]:
        return {}

    def _seek_samples(self, file: BinaryIO, places: Sequence[int]) -> Iterator[Record]:
        # Media is read after this file would have been closed, and perhaps by other threads.
        for place in places:
            sample, contents = None, {}
            for member in _walk(file, place):
                if member is None:
                    break
                if not member.isreg() or not (parts := _split_name(member.name)):
                    continue
                sample = sample or _Sample(parts[0], place)
                if parts[0] != sample.key or parts[1] in sample.members:
                    break
                sample.members[parts[1]] = (member.offset_data, member.size)
                if kind_of_name(parts[1]) or parts[1] in (self.config.media or ()):
                    contents[member.offset_data] = _read_at(file, member.offset_data, member.size)
            if sample:
                yield self._record(0, sample, file, threading.Lock(), contents)

    @functools.cached_property
    def _index(self) -> tuple[BinaryIO, list[_Sample], str | None]:
        """A sample's members can lie anywhere, so a stream is first copied to a local file."""
        file = self.resources.enter_context(storage.open_file(self.uri, 8 << 20))
        stream = decompress(file)
        fault = None
        if stream is not file or not (storage.is_local(self.uri) or storage.is_web(self.uri)):
            file = cast(BinaryIO, self.resources.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            try:
                while chunk := stream.read1(1 << 16):  # type: ignore[attr-defined]
                    file.write(chunk)
            except READ_FAULTS as error:
                if not is_damage(error):
                    raise
                fault = f"it cannot be decompressed to its end ({error})"
        samples, damaged = _gather(file)
        if damaged:
            lost = _mark_partial(samples)
            fault = "it is cut short or has a broken header" if samples else "it is not a tar file"
            fault += f"; {lost} partial sample(s) were left out" if lost else ""
        return file, samples, fault

    def _record(
        self, row: int, sample: _Sample, file: BinaryIO, lock: Any, contents: dict[int, bytes] | None = None
    ) -> Record:
        def read(offset: int, size: int) -> bytes:
            if contents and offset in contents:
                return contents[offset]
            with lock:
                return _read_at(file, offset, size)

        key = printable(sample.key)
        values: dict[str, Any] = {"key": key}
        blobs, error = {}, None
        for suffix in sorted(sample.members, key=natural_order):
            offset, size = sample.members[suffix]
            blob = Blob(f"{key}.{suffix}", size, functools.partial(read, offset, size))
            if kind_of_name(suffix) or suffix in (self.config.media or ()):
                blobs[suffix] = blob
            elif suffix.rpartition(".")[2] in TEXT_SUFFIXES:
                try:
                    add_sidecar(values, suffix, blob, self.config)
                except RowError as failure:
                    error = failure
        values = values | {name: value for name, value in self.partitions.items() if name not in values}
        return Record(self.source, row, sample.place, values, f"sample {key}", error, blobs)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _split_name(path: str) -> tuple[str, str] | None:
    folder, name = posixpath.split(posixpath.normpath(path))
    stem, _, suffix = name.partition(".")
    if not stem or not suffix or "__MACOSX" in folder or name.lower() == "thumbs.db":
        return None
    return posixpath.join(folder, stem), printable(suffix.lower())


def _walk(file: BinaryIO, offset: int) -> Iterator[tarfile.TarInfo | None]:
    """Each member, and None for each damaged stretch. The tarfile module stops at one without a word."""
    ended = False
    while len(block := _read_at(file, offset, _BLOCK)) == _BLOCK:
        if not block.strip(b"\0"):
            ended = True
            offset += _BLOCK
            continue
        ended = False
        file.seek(offset)
        try:
            archive = tarfile.TarFile(fileobj=file, tarinfo=_Header, encoding="utf-8")
            member = archive.next()
        except (tarfile.TarError, ValueError, RecursionError, IndexError):
            member = None
        yield member
        if member is not None:
            offset = max(archive.offset, offset + _BLOCK)
            continue
        offset += _BLOCK
        while (block := _read_at(file, offset, _BLOCK)) and block[257:262] != b"ustar":
            offset += _BLOCK
    if not ended:
        yield None


def _gather(file: BinaryIO) -> tuple[list[_Sample], bool]:
    length = file.seek(0, 2)
    samples: list[_Sample] = []
    by_key: dict[str, _Sample] = {}
    stored: dict[str, tuple[int, int]] = {}
    last: _Sample | None = None
    damaged = after_damage = False
    for member in _walk(file, 0):
        if member is None:
            damaged = after_damage = True
            if last:
                last.doubtful = True
            continue
        name = posixpath.normpath(member.name)
        if member.isreg():
            stored[name] = (member.offset_data, member.size)
        elif member.islnk() or member.issym():
            folder = posixpath.dirname(name) if member.issym() else ""
            stored[name] = stored.get(posixpath.normpath(posixpath.join(folder, member.linkname)), (0, 0))
        else:
            continue
        if not (parts := _split_name(name)):
            continue
        sample = by_key.get(parts[0])
        if sample is None or parts[1] in sample.members:
            sample = last = by_key[parts[0]] = _Sample(parts[0], member.offset)
            samples.append(sample)
        sample.members[parts[1]] = stored[name]
        sample.scattered |= sample is not last or after_damage or not member.isreg()
        sample.doubtful |= after_damage
        sample.cut |= sum(stored[name]) > length
        last, after_damage = sample, False
    return samples, damaged


def _mark_partial(samples: list[_Sample]) -> int:
    """Near damage, a sample that lacks members which others have is taken to have lost them."""
    shapes = {frozenset(sample.members) for sample in samples}
    anywhere = any(sample.scattered and not sample.doubtful for sample in samples)
    anywhere |= any(sample.scattered and sample.cut for sample in samples)
    for sample in samples:
        if anywhere or sample.doubtful:
            sample.cut |= any(sample.members.keys() < shape for shape in shapes)
    return sum(sample.cut for sample in samples)
