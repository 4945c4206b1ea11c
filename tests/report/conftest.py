"""Outputs made by the real stages, called without Ray, with answers that the test chooses."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest

from pipeline.config.jobfile import load_job
from pipeline.driver.summary import Summary
from pipeline.io import storage, tables
from pipeline.io.schemas import ANSWERS
from pipeline.planning.changes import stored_settings, stored_source
from pipeline.planning.resolved import ResolvedJob
from pipeline.sources import discover
from pipeline.stages import output
from pipeline.stages.assemble import Assembler, Part
from pipeline.stages.index import Indexer
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease
from pipeline.state.manifest import Entry, Manifest
from tests.support.jobs import stand_in_job


class Output:
    def __init__(self, folder, model, **sections):
        self.folder, self.uri = folder / "out", str(folder / "out")
        self.resolved = ResolvedJob.resolve(load_job(stand_in_job(folder, model, **sections)))
        self.state = StateFolder(self.uri)
        self.state.create()
        self.manifest = Manifest(stored_settings(self.resolved), None, stored_source(self.resolved.job))
        self.manifest.entries = {shard.name: Entry(shard) for shard in discover(self.resolved.job.input)}
        self.manifest.save(self.state)

    @property
    def indexed(self):
        return [entry for entry in self.manifest.entries.values() if entry.indexed]

    def index(self, shards=None):
        for entry in list(self.manifest.entries.values())[:shards]:
            entry.indexed = Indexer(self.resolved, self.state)(entry.shard)[1]
        self.manifest.save(self.state)
        return self

    def answer(self, reply):
        """`reply(task, row)` gets a scanned row, and gives an answer's fields or None to leave it waiting."""
        answers = []
        usual = {"finish_reason": "stop", "prompt_tokens": 7, "completion_tokens": 1}
        for entry in self.indexed:
            rows = tables.read_table(self.state.index_file(entry.indexed.scan_id)).to_pylist()
            requests = tables.read_table(self.state.index_file(entry.indexed.requests_id)).to_pylist()
            for request, row in zip(requests, rows * len(self.resolved.job.tasks), strict=True):
                if request["key"] and (fields := reply(request["task"], row)):
                    answers.append({"key": request["key"], "time": 0.0} | ({} if "error" in fields else usual) | fields)
        AnswerStore(self.state.answers).add(pa.Table.from_pylist(answers, ANSWERS))
        return self

    def publish(self):
        """Write the file of each shard that has all its answers."""
        entries = self.indexed
        columns = output.unified_columns(entries)
        layouts = output.layouts(entries, columns)
        parts = [Part(output.part_name(e.shard.name), e.indexed, layouts[e.shard.name], None) for e in entries]
        with Lease(self.state, 60) as claim:
            assembler = Assembler(self.state, output.OutputFormat(columns, self.manifest.settings), parts, claim, 1)
            keys = pa.concat_tables(map(assembler.read, range(len(parts))))
            for position, published, _ in assembler.publish(assembler.find_answers(keys)):
                entries[position].published = published
        self.manifest.save(self.state)
        return self

    def finish(self, **figures):
        self.publish()
        summary = replace(Summary(seconds={"index": 2.0, "infer": 150.0, "total": 160.0}), **figures)
        storage.write_bytes(storage.join(self.uri, output.SUMMARY), json.dumps(summary.as_dict()).encode())
        storage.write_bytes(storage.join(self.uri, output.SUCCESS), b"")
        return self


@pytest.fixture
def begin(tmp_path, cheap_model):
    """Begins a job over what the test has put in tmp_path/in."""
    (tmp_path / "in").mkdir()
    return lambda **sections: Output(tmp_path, cheap_model, **sections)
