"""Files that a table names without their endings, such as `0a1f` for `0a1f.jpg`."""

import contextlib
import functools
import itertools
import posixpath

from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.sources.base import Reader, intact
from pipeline.sources.filenames import is_media
from pipeline.sources.roles import HEAD_ROWS, Group, is_stem
from pipeline.sources.rows.loader import Content, Loader, Reference


class Stems:
    def __init__(self, reader: Reader, loader: Loader) -> None:
        self._reader = reader
        self._loader = loader
        self._folder = storage.absolute(reader.config.base) if reader.config.base else reader.folder
        self._list = functools.lru_cache(64)(self._list_folder)

    def find_column(self) -> Group:
        """The column named like `image_id` by which one of the first rows finds a file. Others are only ids."""
        if not (candidates := list(filter(is_stem, self._reader.roles.evidence))):
            return ()
        with contextlib.closing(self._reader.records()) as records:
            head = [record.values for record in itertools.islice(intact(records), HEAD_ROWS)]
        for name in candidates:
            if any(self._files(stem) for row in head if _is_inside(stem := str(row.get(name)))):
                return (name,)
        return ()

    def load(self, reference: Reference) -> Content:
        """The loader goes first, so a folder is listed only if its guards have allowed the path."""
        try:
            return self._loader.load(reference)
        except RowError as error:
            missing = error.code == "missing_file" and error.transient
            if not missing or not isinstance(reference, str) or is_media(reference, self._reader.opened):
                raise
            if not (files := self._files(reference.strip())):
                raise
        if len(files) > 1:
            raise RowError("bad_row", f"it could end in {files[0]} or {files[1]}: give the file's whole name")
        return self._loader.load(reference.strip() + files[0])

    def _files(self, stem: str) -> list[str]:
        """The endings that make the stem a media file's name."""
        folder, name = posixpath.split(stem)
        is_absolute = stem.startswith("/") or "://" in stem
        return self._list(folder if is_absolute else storage.join(self._folder, folder).rstrip("/")).get(name, [])

    def _list_folder(self, folder: str) -> dict[str, list[str]]:
        endings: dict[str, list[str]] = {}
        for name in () if storage.is_web(folder) else storage.list_names(folder):
            stem, ending = posixpath.splitext(name)
            if is_media(ending, self._reader.opened):
                endings.setdefault(stem, []).append(ending)
        return endings


def _is_inside(path: str) -> bool:
    return not path.startswith("/") and not any(mark in path for mark in ("..", ":", "\0"))
