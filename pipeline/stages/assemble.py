"""Step 4: answers back to their rows, and one output file a shard. Each method after `read` follows a shuffle."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes
from pipeline.stages.group import keys_to_look_up
from pipeline.stages.news import News, find_news
from pipeline.stages.output import OutputFormat
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Claim
from pipeline.state.manifest import Indexed, Published


@dataclass(frozen=True)
class Part:
    """An output file to write."""

    name: str
    indexed: Indexed
    layout: str
    digest: str | None  # of the file that is there now
    held: bool = False  # only find out whether it has all its answers
    replaces: bool = False  # a file is there now, whether or not its digest is known


@dataclass(frozen=True)
class Assembler:
    state: StateFolder
    format: OutputFormat
    parts: list[Part]
    claim: Claim
    partitions: int

    def read(self, shard: int) -> pa.Table:
        return keys_to_look_up(self.state.index_file(self.parts[shard].indexed.asked_id), shard, self.partitions)

    def find_answers(self, keys: pa.Table) -> pa.Table:
        """By key. A key with no answer leaves a row of nulls."""
        answers = AnswerStore(self.state.answers).look_up(keys["key"])
        found = answers.take(pc.index_in(keys["key"], answers["key"].combine_chunks()))
        return found.drop_columns(["run", "time"]).append_column("shard", keys["shard"])

    def publish(self, answers: pa.Table) -> list[tuple[int, Published | None, News]]:
        """By shard. A shard that lacks an answer is not written, and gives None."""
        return [(shard, *self._publish(self.parts[shard], own)) for shard, own in tables.split_by(answers, "shard")]

    def _publish(self, part: Part, answers: pa.Table) -> tuple[Published | None, News]:
        joined = self.format.join(self.state, part.indexed, answers)
        if not joined.answered.all():
            return None, News()
        data = tables.to_parquet(joined.table)
        digest, news = hash_bytes(data), News()
        if digest != part.digest and not part.held:
            uri = storage.join(self.state.output, part.name)
            news = find_news(joined.table, uri if part.replaces else None, self.format.settings["tasks"])
            self.claim.verify()
            storage.write_bytes(uri, data)
        rows = len(joined.table)
        failed = rows - joined.table["error"].null_count
        return Published(part.layout, digest, failed, joined.retry, rows, len(data), part.indexed.scan_id), news
