"""WebDataset tars. Members whose paths agree up to the first dot of the file name make one sample."""

import functools
import posixpath
import re
import tarfile
import tempfile
import threading
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from pipeline.config.names import natural_order
from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.text import decompress, printable
from pipeline.sources.base import READ_FAULTS, Blob, Damage, Reader, Record, is_damage
from pipeline.sources.filenames import composed, count_suffixes, is_clutter, is_media, unread_media
from pipeline.sources.formats.sidecars import TEXT_SUFFIXES, add_sidecar

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 20


@dataclass
class _Sample:
    key: str
    start: int
    members: dict[str, tuple[int, int]] = field(default_factory=dict)  # suffix to offset and size
    dotted: dict[str, str] = field(default_factory=dict)  # the paths of members whose suffix has a dot in it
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
        optional = self.config.media_optional or self.config.media is not None  # named media is checked with the row
        expects_media = not optional and any(self._is_read(end) for sample in samples for end in sample.members)
        for row, sample in enumerate(samples):
            if (wanted is None or sample.place in wanted) and not sample.cut:
                record = self._record(row, sample, file, lock)
                if expects_media and not (record.blobs or record.error or self.roles.among(tuple(record.values)).asks):
                    advice = "set input.media_optional to ask such rows without media"
                    record.error = RowError("no_media", f"it has no image or clip, though others do: {advice}")
                yield record
        if damage:
            raise Damage(damage)

    def find_evidence(self) -> dict[str, str]:
        return {}

    def whole_sample(self, row: int) -> tuple[str, dict[str, bytes]]:
        """A row's key and all its members by suffix, whether or not a job reads them."""
        file, samples, _ = self._index
        if row >= len(samples) or samples[row].cut:
            raise Damage("the tar has lost this sample")
        return printable(samples[row].key), {end: _read_at(file, *span) for end, span in samples[row].members.items()}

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
                if composed(parts[0]) != composed(sample.key) or parts[1] in sample.members:
                    break
                sample.members[parts[1]] = (member.offset_data, member.size)
                if self._is_media(parts[1]):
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
        samples, damaged, strays = _gather(file)
        samples = _part_at_last_dots(samples, self.config.media or (), file.seek(0, 2))
        unused = (f"_.{suffix}" for sample in samples for suffix in sample.members if self._is_unused(suffix))
        self.skipped = count_suffixes([*strays, *unused])
        if damaged:
            lost = _mark_partial(samples)
            fault = "it is cut short or has a broken header" if samples else "it is not a tar file"
            fault += f"; {lost} partial sample(s) were left out" if lost else ""
        return file, samples, fault

    def _is_media(self, suffix: str) -> bool:
        return self._is_read(suffix) or suffix in (self.config.media or ())

    def _is_read(self, suffix: str) -> bool:
        return is_media(f"_.{suffix}", self.opened)

    def _is_unused(self, suffix: str) -> bool:
        """Whether a member is neither read nor named in an error."""
        if suffix.rpartition(".")[2] in TEXT_SUFFIXES:
            return False
        if self.config.media is not None:
            return suffix not in self.config.media
        return not (self._is_read(suffix) or unread_media(f"_.{suffix}"))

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
            if self._is_media(suffix):
                blobs[suffix] = blob
            elif suffix.rpartition(".")[2] in TEXT_SUFFIXES:
                try:
                    add_sidecar(values, suffix, blob, self.config)
                except RowError as failure:
                    error = failure
            elif self.config.media is None and (unread := unread_media(blob.name)):
                error = RowError(unread.code, f"{unread}; to ask without it, name the other members in input.media")
        values = values | {name: value for name, value in self.partitions.items() if name not in values}
        return Record(self.source, row, sample.place, values, f"sample {key}", error, blobs)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _split_name(path: str) -> tuple[str, str] | None:
    path = posixpath.normpath(path)
    folder, name = posixpath.split(path)
    stem, _, suffix = name.partition(".")
    if not stem or not suffix or is_clutter(path):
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


def _gather(file: BinaryIO) -> tuple[list[_Sample], bool, list[str]]:
    """The samples, whether the archive is damaged, and the names of the members that are in no sample."""
    strays = []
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
            strays.append(name)
            continue
        sample = by_key.get(composed(parts[0]))
        if sample is None or parts[1] in sample.members:
            sample = last = by_key[composed(parts[0])] = _Sample(parts[0], member.offset)
            samples.append(sample)
        sample.members[parts[1]] = stored[name]
        if "." in parts[1]:
            sample.dotted[parts[1]] = name
        sample.scattered |= sample is not last or after_damage or not member.isreg()
        sample.doubtful |= after_damage
        sample.cut |= sum(stored[name]) > length
        last, after_damage = sample, False
    return samples, damaged, strays


def _part_at_last_dots(samples: list[_Sample], named: Collection[str], length: int) -> list[_Sample]:
    """`Screen at 09.15.02.png` is a name with dots in it, not the member `15.02.png` of a sample."""
    suspects = [
        each for each in samples if len(each.dotted) == len(each.members) and each.dotted.keys().isdisjoint(named)
    ]
    shapes = Counter(frozenset(sample.members) for sample in suspects)
    parted: dict[int, list[_Sample]] = {}
    for sample in suspects:
        parts: dict[str, _Sample] = {}
        for suffix, path in sample.dotted.items():
            key = posixpath.splitext(path)[0]
            key = posixpath.splitext(key)[0] if is_media(key) else key  # as in a.jpg.json
            if (part := parts.get(composed(key))) is None:
                start = sample.members[suffix][0] + 2  # no header lies there, so no other sample has the place
                part = parts[composed(key)] = _Sample(key, start, scattered=True, doubtful=sample.doubtful)
            part.members[printable(path[len(key) + 1 :].lower())] = sample.members[suffix]
            part.cut |= sum(sample.members[suffix]) > length
        middles = [part.key[len(sample.key) + 1 :] for part in parts.values()]
        has_spaces = any(" " in posixpath.basename(part.key) for part in parts.values())
        stand_alone = all(len(part.members) > 1 for part in parts.values()) or all("." in each for each in middles)
        numbered = all(re.search(r"\d", each) for each in middles)
        if shapes[frozenset(sample.members)] == 1 and (has_spaces or (numbered and stand_alone)):
            parted[id(sample)] = list(parts.values())
    return [part for sample in samples for part in parted.get(id(sample), [sample])]


def _mark_partial(samples: list[_Sample]) -> int:
    """Near damage, a sample that lacks members which others have is taken to have lost them."""
    shapes = {frozenset(sample.members) for sample in samples}
    anywhere = any(sample.scattered and not sample.doubtful for sample in samples)
    anywhere |= any(sample.scattered and sample.cut for sample in samples)
    for sample in samples:
        if anywhere or sample.doubtful:
            sample.cut |= any(sample.members.keys() < shape for shape in shapes)
    return sum(sample.cut for sample in samples)
