"""Long documents and videos in a folder, cut into shards of a few of their rows each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pipeline.errors import RowError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.io.text import printable
from pipeline.media import check_size
from pipeline.media.containers import HEAD_BYTES, container_of_bytes, container_of_name
from pipeline.media.parts import PartedFile
from pipeline.records import Shard
from pipeline.sources.cuts import Cutter
from pipeline.sources.formats.folder import Member
from pipeline.sources.listing import Listing

PIECE_ROWS = 100
_MOST_PIECES = 32  # since each one opens the whole file
_FEW_FILES = 64  # with more, the workers have enough to share, and only large files are opened here
_LARGE_BYTES = 8 << 20


def cut_long_files(
    listing: Listing, members: Sequence[Member], cutter: Cutter, previous: Sequence[Shard]
) -> dict[str, list[Shard]]:
    """The shards of each member that is cut. A file that was in a bundle stays there."""
    bundled: set[str] = set()
    earlier: defaultdict[str, list[int]] = defaultdict(list)
    for shard in (shard for shard in previous if shard.format == "folder"):
        if "cut" in shard.detail:
            earlier[shard.detail["cut"]].append(shard.detail["start"])
        else:
            bundled.update(member["name"] for member in shard.detail["members"] if member["size"])
    splits = cutter.splits
    files = [each for each in members if container_of_name(each["name"], splits)] if splits else []
    cut = {}
    for member in (member for member in files if member["name"] not in bundled):
        version = hash_values(member, repr(cutter.pages), repr(cutter.media.video))
        starts = sorted(earlier[version])
        if not starts and (len(files) <= _FEW_FILES or member["size"] >= _LARGE_BYTES):
            rows = _count_rows(listing, member, cutter)
            starts = list(range(0, rows, max(PIECE_ROWS, -(-rows // _MOST_PIECES))))
        if len(starts) > 1:
            cut[member["name"]] = list(_pieces(listing, member, version, starts))
    return cut


def _count_rows(listing: Listing, member: Member, cutter: Cutter) -> int:
    """0 for a file that cannot be opened, which is left whole for its scan to report."""
    uri = storage.join(listing.root, member["name"])
    try:
        check_size(member["size"], cutter.media)
        format = container_of_bytes(storage.read_head(uri, HEAD_BYTES), cutter.splits)
        return len(cutter.numbers(PartedFile.at(uri, format, cutter.media))) if format else 0
    except (RowError, OSError):
        return 0


def _pieces(listing: Listing, member: Member, cut: str, starts: list[int]) -> Iterator[Shard]:
    tables = {table: listing.nearby[table].version for table in filter(None, [member.get("metadata")])}
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        detail = {"members": [member], "tables": tables, "cut": cut, "start": start, "stop": stop}
        name, version = f"{printable(member['name'])}#{start:07d}", hash_values(member, start, stop)
        yield Shard(name, "folder", listing.root, version, member["size"] // len(starts), detail)
