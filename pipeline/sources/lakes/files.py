"""What a table's library tells us of one live file."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

from pipeline.io.keys import hash_values
from pipeline.sources.formats.changes import Changes


@dataclass(frozen=True)
class LiveFile:
    uri: str
    detail: dict[str, Any] = field(default_factory=dict)  # for its reader
    mark: str = ""  # differs whenever the log gives the same file other rows


def parquet_file(uri: str, changes: Changes) -> LiveFile:
    """A file that the log has not changed is the same shard as it would be outside a table."""
    if changes == Changes():
        return LiveFile(uri)
    return LiveFile(uri, {"changes": asdict(changes)}, hash_values(asdict(changes)))


def store_options(uri: str) -> dict[str, str]:
    """The libraries written in Rust have S3 clients of their own, which must be told of a plain HTTP endpoint."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint or not uri.startswith("s3://"):
        return {}
    return {"aws_endpoint": endpoint, "allow_http": str(endpoint.startswith("http://")).lower()}
