"""An output in the forms that a training run reads: JSON Lines, and WebDataset tars."""

import io
import posixpath
import re
import tarfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import filetype
from pydantic_core import to_json

from pipeline.errors import MmpipeError, RowError
from pipeline.io import storage
from pipeline.io.keys import hash_bytes, hash_values
from pipeline.media.parts import file_digest, part_of
from pipeline.records import MediaInfo
from pipeline.report.export import Selection, check_target, writing
from pipeline.report.rows import input_names, reading_job
from pipeline.report.status import Settled
from pipeline.sources.base import READ_FAULTS
from pipeline.sources.cuts import Cutter
from pipeline.sources.formats.webdataset import TarReader
from pipeline.sources.rows import open_readers
from pipeline.stages.scan import fetch_media

Members = dict[str, bytes]  # by suffix

_TAR = re.compile(r"mmpipe-\d{6,}\.tar")


def export_jsonl(uri: str, file: str, where: str | None = None) -> dict[str, Any]:
    """A line for each row, with all the output's columns."""
    selection, target = Selection(uri, where), storage.absolute(file)
    check_target(selection.snapshot, target)
    with writing(target) as lines:
        for settled in selection.parts():
            lines.writelines(_json(row) + b"\n" for row in selection.records(settled))
    return selection.counts(target)


def export_webdataset(uri: str, folder: str, where: str | None = None) -> dict[str, Any]:
    """A tar for each shard that has rows to export. They replace those of an earlier export."""
    selection, target = Selection(uri, where), storage.absolute(folder)
    check_target(selection.snapshot, target, is_folder=True)
    names: list[str] = []
    for settled in selection.parts():
        names.append(f"mmpipe-{len(names):06}.tar")
        with writing(storage.join(target, names[-1])) as file, tarfile.open(fileobj=file, mode="w") as archive:
            for key, members in _samples(selection, settled):
                for suffix, data in members.items():
                    header = tarfile.TarInfo(f"{key}.{suffix}")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
    earlier = set(filter(_TAR.fullmatch, storage.list_names(target))) - set(names)
    storage.remove(storage.join(target, name) for name in earlier)
    return selection.counts(target) | {"files": len(names)}


def _samples(selection: Selection, settled: Settled) -> Iterator[tuple[str, Members]]:
    """A row that came from a tar keeps its members. Any other gets its media, and its columns as JSON."""
    snapshot, origin = selection.snapshot, settled.origin
    job, inputs = reading_job(snapshot), input_names(snapshot, settled)
    cells = Cutter.of(job.input, job.media).columns.names  # such as `page`
    index = snapshot.read_index(origin.indexed.scan_id, ["place", "media"])
    if index is None:
        raise MmpipeError("A run has changed the output during the export: export again.")
    scanned = index.take(settled.positions).to_pylist()
    wanted = {row["place"]: [MediaInfo(**info) for info in row["media"]] for row in scanned}
    keys: set[str] = set()
    tars = {reader.source: reader for _, reader in open_readers(origin.shard, job) if isinstance(reader, TarReader)}
    fetched = fetch_media(origin.shard, job, wanted, snapshot.state.staging(origin.indexed.scan_id))  # read if needed
    opened = None

    @lru_cache(1)  # for the pages of a document
    def whole_sample(tar: TarReader, number: int) -> tuple[str, Members, dict[str, str]]:
        nonlocal opened
        if tar is not opened:
            current.close()
            opened = current.enter_context(tar)
        key, members = tar.whole_sample(number)
        return key, members, {suffix: hash_bytes(data) for suffix, data in members.items()}

    with ExitStack() as current:  # one tar is open at a time
        for row, (place, infos) in zip(selection.records(settled), wanted.items(), strict=True):
            try:
                if tar := tars.get(row["source"]):
                    key, members, digests = whole_sample(tar, row["source_row"])
                    part = row["row_id"].rpartition("#")[2].partition("/")[2]  # a page or a segment
                    cut = {file_digest(info) for info in infos if part and part_of(info)}
                    members = {suffix: data for suffix, data in members.items() if digests[suffix] not in cut}
                    key += f"_{part}" if part else ""
                else:
                    key, digests = hash_values(row["row_id"]), {}
                    members = {"json": _json({inputs[name]: row[name] for name in inputs})}
                if any(info.digest not in digests.values() for info in infos):
                    _add_media(members, next(contents for at, contents in fetched if at == place))
            except (RowError, *READ_FAULTS) as error:
                raise MmpipeError(
                    f"{row['row_id']} cannot be read from the input again ({str(error).rstrip('.')}): "
                    "restore the input or run the job again, and then export."
                ) from None
            added = {name: row[name] for name in row if name not in inputs or inputs[name] in cells}
            _add_answers(members, added, snapshot.tasks)
            yield _free_key(key, keys), members


def _add_media(members: Members, contents: list[bytes] | RowError) -> None:
    if isinstance(contents, RowError):
        raise contents
    for number, data in enumerate(contents):
        suffix = filetype.guess_extension(data) or "bin"
        _add(members, f"{number}.{suffix}" if len(contents) > 1 else suffix, data)


def _add_answers(members: Members, answers: dict[str, Any], tasks: Collection[str]) -> None:
    _add(members, "answers.json", _json(answers))
    for task in tasks:
        if isinstance(answers[task], str):
            _add(members, re.sub(r"[^\w-]", "_", task.lower()) + ".txt", answers[task].encode())


def _add(members: Members, suffix: str, data: bytes) -> None:
    while suffix in members:
        suffix = f"new.{suffix}"
    members[suffix] = data


def _free_key(key: str, taken: set[str]) -> str:
    """A reader ends a key at the first dot of a file's name, and takes equal keys for one sample."""
    folder, name = posixpath.split(key)
    key = free = posixpath.join(folder, name.replace(".", "_"))
    if free in taken:
        free = f"{key}_{len(taken)}"
    while free in taken:
        free += "_"
    taken.add(free)
    return free


def _json(value: object) -> bytes:
    return to_json(value, bytes_mode="base64", inf_nan_mode="null")
