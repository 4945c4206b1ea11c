"""Shards that lack the media or a prompt's column which the job's other shards have.

Their rows would be asked about no picture, or with a gap in the prompt, and nothing would look wrong.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from jinja2 import Environment, nodes

from pipeline.config.job import Job
from pipeline.config.names import find_column
from pipeline.records import Shard
from pipeline.sources.base import READ_FAULTS
from pipeline.sources.discovery import source_of
from pipeline.sources.roles import is_prompt, media_rank
from pipeline.sources.rows import open_readers
from pipeline.state.manifest import Entry, decode_schema
from pipeline.tasks.kinds import prompted
from pipeline.tasks.prompts import Prompter

_MEDIA = "media column"
_FOLDER = "the folder of media"


@dataclass
class _Source:
    """One file, however it was cut into shards, or all the bundles of a folder."""

    shards: list[Shard] = field(default_factory=list)
    schemas: set[str] = field(default_factory=set)
    is_indexed: bool = True
    has_rows: bool = False
    has_media: bool = False
    has_prompts: bool = False


class MissingColumns:
    def __init__(self, job: Job) -> None:
        self._job = job
        asking = prompted(job).values()
        self._needs_prompts = any(task.prompt is None for task in asking)
        self._only_own_prompts = bool(job.tasks) and sum(task.prompt is None for task in asking) == len(job.tasks)
        templates = [template for name, task in job.tasks.items() for template in Prompter(name, task).templates]
        self._needed = {name for template in templates for name in _needed(template.source)}
        self._columns = cache(lambda schemas: {name for schema in schemas for name in decode_schema(schema).names})
        self._prompt_columns = cache(self._find_prompt_columns)
        self._declares_media: dict[str, bool] = {}

    def find(self, entries: Sequence[Entry]) -> dict[str, str]:
        """For each shard that lacks a column, its name and a message that says which."""
        sources = _by_source(entries)
        has = {name: self._what_it_has(source) for name, source in sources.items() if source.has_rows}
        examples = {need: name for name, needs in reversed(has.items()) for need in needs}
        found: dict[str, str] = {}
        for name, needs in has.items():
            source = sources[name]
            lacks = [need for need in sorted(examples) if need not in needs]
            if _MEDIA in lacks and self._is_meant_as_text(name, source):
                lacks.remove(_MEDIA)
            if lacks and source.is_indexed:
                way_out = "set input.media_optional" if lacks[0] == _MEDIA else "leave it out with input.exclude"
                reason = f"it has no {lacks[0]}, which {examples[lacks[0]]} has: add it, or {way_out}."
                found |= {shard.name: reason for shard in source.shards}
        return found

    def _find_prompt_columns(self, schemas: frozenset[str]) -> list[str]:
        return [name for name in self._needed if find_column(name, self._columns(schemas))]

    def _what_it_has(self, source: _Source) -> set[str]:
        has = {f"column {name!r} for the prompt" for name in self._prompt_columns(frozenset(source.schemas))}
        if source.has_media:
            has.add(_MEDIA)
        if source.has_prompts and self._needs_prompts:
            has.add("prompt column")
        return has

    def _is_meant_as_text(self, name: str, source: _Source) -> bool:
        """A conversation says itself which media it has, and a media column may be empty throughout."""
        columns = self._columns(frozenset(source.schemas))
        if self._only_own_prompts and source.has_prompts and not any(map(is_prompt, columns)):
            return True
        config = self._job.input
        if self._job.only_dedupes or config.media_optional or config.media is not None or any(map(media_rank, columns)):
            return True
        if name not in self._declares_media:  # an index keeps no column of bytes
            self._declares_media[name] = False
            _, reader = next(open_readers(source.shards[0], self._job))
            with suppress(*READ_FAULTS), reader:
                self._declares_media[name] = any(map(media_rank, reader.column_names(())))
        return self._declares_media[name]


def _by_source(entries: Sequence[Entry]) -> dict[str, _Source]:
    sources: dict[str, _Source] = {}
    for entry in entries:
        source = sources.setdefault(_FOLDER if entry.shard.format == "folder" else source_of(entry.shard), _Source())
        source.shards.append(entry.shard)
        if indexed := entry.indexed:
            source.schemas.add(indexed.columns)
            source.has_rows |= indexed.rows_read > 0
            source.has_media |= indexed.media_refs > 0
            source.has_prompts |= indexed.has_prompts
        else:
            source.is_indexed = False
    return sources


def _needed(template: str) -> set[str]:
    """The columns that a template reads, less those that it tests or gives a default."""
    tree = Environment().parse(template)
    assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    return set(_names(tree)) - assigned - set(_names(nodes.Output(list(_guards(tree)))))


def _names(tree: nodes.Node) -> Iterator[str]:
    yield from (name.name for name in tree.find_all(nodes.Name))
    for item in tree.find_all(nodes.Getitem):  # row["file name"]
        if item.node == nodes.Name("row", "load") and isinstance(item.arg, nodes.Const):
            yield str(item.arg.value)


def _guards(tree: nodes.Template) -> Iterator[nodes.Node]:
    yield from (node.test for node in tree.find_all(nodes.If))
    yield from (node.test for node in tree.find_all(nodes.CondExpr))
    yield from tree.find_all((nodes.Or, nodes.Test))
    yield from (node for node in tree.find_all(nodes.Filter) if node.name in ("default", "d"))
