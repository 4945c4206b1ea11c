"""A zip of images or clips, read as the folder that it would unpack to."""

import functools
import posixpath
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.text import printable
from pipeline.sources import base
from pipeline.sources.base import Blob, Damage
from pipeline.sources.filenames import count_suffixes, is_clutter, is_media
from pipeline.sources.formats.folder import FolderReader, Member, files_of, list_members
from pipeline.sources.formats.metadata import Metadata, is_metadata, read_metadata
from pipeline.sources.listing import Listing


class ZipReader(FolderReader):
    @property
    def folder(self) -> str:
        return super(FolderReader, self).folder

    @functools.cached_property
    def members(self) -> Sequence[Member]:
        files = {
            name: storage.FileInfo(name, info.file_size, "")
            for name, info in self._files.items()
            if not is_clutter(name)
        }
        media = [name for name in files if is_media(name, self.opened)]
        if not media:
            raise Damage("it holds no image or clip; if it holds tables, unpack it")
        members = list_members(Listing(self.uri, files=files, nearby=files, whole_folder=True), media, self._tables)
        start = self.detail.get("start", 0)
        if not start:
            used = {name for member in members for name in files_of(member)}
            self.skipped = count_suffixes(self._files.keys() - used - self._tables.keys())
        return members[start : start + self.detail.get("rows", len(members))]

    def metadata(self, table: str) -> Metadata:
        return self._tables[table]

    def source_of(self, name: str) -> str:
        return f"{self.source}/{printable(name)}"

    def blob(self, name: str, size: int) -> Blob:
        def read() -> bytes:
            with self._open(name) as file:
                return file.read(size + 1)

        return Blob(printable(name), size, read)

    def split(self) -> list[dict[str, int]]:
        if storage.is_web(self.uri):  # each piece would download all of it
            return []
        pieces: list[dict[str, int]] = []
        for at, member in enumerate(self.members):
            if not pieces or pieces[-1]["size"] >= base.SHARD_BYTES or pieces[-1]["rows"] >= base.SHARD_ROWS:
                pieces.append({"start": at, "rows": 0, "size": 0})
            pieces[-1]["rows"] += 1
            pieces[-1]["size"] += member["size"]
        return pieces

    @functools.cached_property
    def _archive(self) -> zipfile.ZipFile:
        file = self.resources.enter_context(storage.open_file(self.uri))
        try:
            try:  # macOS writes names in UTF-8 without saying so
                return zipfile.ZipFile(file, metadata_encoding="utf-8")
            except UnicodeDecodeError:
                return zipfile.ZipFile(file, metadata_encoding=self.config.encoding)
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise Damage(f"it is not a zip file, or is cut short ({error})") from None

    @functools.cached_property
    def _files(self) -> dict[str, zipfile.ZipInfo]:
        infos = (info for info in self._archive.infolist() if not info.filename.endswith(("/", "\\")))
        named = {posixpath.normpath(info.filename.replace("\\", "/")): info for info in infos}
        return dict(sorted(named.items()))

    @functools.cached_property
    def _tables(self) -> dict[str, Metadata]:
        tables = {}
        for name in (name for name in self._files if is_metadata(name) and not is_clutter(name)):
            with tempfile.TemporaryDirectory() as scratch:
                path = posixpath.join(scratch, posixpath.basename(name))
                try:
                    with self._open(name) as packed, open(path, "wb") as copy:
                        shutil.copyfileobj(packed, copy)
                except RowError as error:
                    raise Damage(f"{printable(name)}: {error}") from None
                if table := read_metadata(path, "", self.config):
                    tables[name] = table
        return tables

    @contextmanager
    def _open(self, name: str) -> Iterator[IO[bytes]]:
        if self._files[name].flag_bits & 1:
            raise RowError("undecodable", "it is encrypted: unpack the zip with its password")
        try:
            with self._archive.open(self._files[name]) as file:
                yield file
        except (*base.READ_FAULTS, zipfile.BadZipFile, NotImplementedError) as error:
            if not base.is_damage(error):
                raise
            raise RowError("undecodable", f"it cannot be unpacked ({error})") from None
