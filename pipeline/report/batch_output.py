"""Answers as OpenAI batch output, for a job whose input was OpenAI batch requests."""

import json
import mmap
import tempfile
import time
from typing import IO, Any

from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.report.status import Snapshot
from pipeline.tasks.columns import samples
from pipeline.tasks.kinds import kind_of

_IN_MEMORY_BYTES = 128 << 20


def export_batch(uri: str, file: str, task: str | None = None) -> dict[str, Any]:
    """Write a line for each settled row, in input order, and return the counts."""
    snapshot = Snapshot(uri)
    task, target = _choose_task(snapshot, task), storage.absolute(file)
    if not kind_of(snapshot.tasks[task]).generates or samples(snapshot.tasks[task]) > 1:
        raise ConfigError(f"Task {task!r} has no single text answer for each request, so it cannot be exported.")
    if "custom_id" not in snapshot.columns.names:
        raise ConfigError("The job's input was not OpenAI batch requests: its rows have no custom_id.")
    _check_target(snapshot, target)
    created, model = int(time.time()), snapshot.model
    columns = list({"row_id", "custom_id", task, f"{task}_info"} | ({"url"} & set(snapshot.columns.names)))
    counts = {"answered": 0, "failed": 0}
    with tempfile.TemporaryFile() as lines:
        for settled in snapshot.settled(snapshot.shards, columns):
            for row in (row for batch in settled.rows.to_batches(4096) for row in batch.to_pylist()):
                line = _line(row, task, created, model)
                counts["failed" if line["error"] else "answered"] += 1
                lines.write(json.dumps(line).encode() + b"\n")
        _store(lines, target)
    waiting = sum(shard.indexed.rows for shard in snapshot.shards) - sum(counts.values())
    return {"file": storage.redact(target), **counts, "waiting": waiting}


def _choose_task(snapshot: Snapshot, task: str | None) -> str:
    names = list(snapshot.tasks)
    if not snapshot.shards:
        raise ConfigError("The job has indexed no rows yet, so there is nothing to export.")
    if task is None and len(names) == 1:
        return names[0]
    if task is None or task not in names:
        problem = "several tasks" if task is None else f"no task {task!r}"
        raise ConfigError(f"The job has {problem}: pass --task with one of {', '.join(names)}.")
    return task


def _check_target(snapshot: Snapshot, target: str) -> None:
    inside = target.removeprefix(snapshot.state.output + "/")
    if inside != target and not inside.startswith("_"):
        raise ConfigError(
            "A file in the job's output would be read as Parquet: choose another folder, or a name that starts with _."
        )
    for shard in (entry.shard for entry in snapshot.manifest.entries.values()):
        members = (storage.join(shard.uri, member["name"]) for member in shard.detail.get("members", ()))
        if target == shard.uri or target in members:
            raise ConfigError(f"{storage.redact(target)} is the job's input: choose another file.")


def _store(lines: IO[bytes], target: str) -> None:
    size = lines.tell()
    lines.seek(0)
    try:
        if size <= _IN_MEMORY_BYTES:
            storage.write_bytes(target, lines.read())
        else:
            with mmap.mmap(lines.fileno(), size, access=mmap.ACCESS_READ) as mapped:
                storage.write_bytes(target, mapped)  # type: ignore[arg-type]
    except OSError as error:
        raise ConfigError(f"{storage.redact(target)} cannot be written: {error.strerror or error}.") from None


def _line(row: dict[str, Any], task: str, created: int, model: str) -> dict[str, Any]:
    name, info = hash_values(row["row_id"], task), row[f"{task}_info"]
    response = None
    if not info["error"]:
        shape = _response if str(row.get("url")).endswith("/responses") else _chat_completion
        response = {
            "status_code": 200,
            "request_id": name,
            "body": shape(name, info.get("text") or row[task], info, created, model),
        }
    custom_id = None if row["custom_id"] is None else str(row["custom_id"])
    return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": info["error"]}


def _chat_completion(name: str, text: str, info: dict[str, Any], created: int, model: str) -> dict[str, Any]:
    message = {"role": "assistant", "content": text, "refusal": None}
    usage = {kind: info[kind] for kind in ("prompt_tokens", "completion_tokens")}
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": created,
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": info["finish_reason"]}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def _response(name: str, text: str, info: dict[str, Any], created: int, model: str) -> dict[str, Any]:
    cut_short = info["finish_reason"] == "length"
    status = "incomplete" if cut_short else "completed"
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": created,
        "model": model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
        "output": [{"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": content}],
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
        "usage": {
            "input_tokens": info["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": info["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": info["prompt_tokens"] + info["completion_tokens"],
        },
    }
