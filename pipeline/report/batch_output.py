"""Answers as OpenAI batch output, for a job whose input was OpenAI batch requests."""

import json
import time
from typing import Any

from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.io.keys import hash_values
from pipeline.report.export import Selection, check_target, writing
from pipeline.report.rows import choose_task, require_one_answer, was_skipped

_SKIPPED = {"code": "skipped", "message": "The task was not asked of this row."}


def export_batch(uri: str, file: str, task: str | None = None, where: str | None = None) -> dict[str, Any]:
    """Write a line for each settled row, in input order, and return the counts."""
    selection = Selection(uri, where)
    snapshot = selection.snapshot
    task, target = choose_task(snapshot, task), storage.absolute(file)
    require_one_answer(snapshot, task, "exported")
    if "custom_id" not in snapshot.columns.names:
        raise ConfigError("The job's input was not OpenAI batch requests: its rows have no custom_id.")
    check_target(snapshot, target)
    created, model = int(time.time()), snapshot.model
    columns = list({"custom_id", task, f"{task}_info"} | ({"url"} & set(snapshot.columns.names)))
    with writing(target) as lines:
        for row in (row for settled in selection.parts(task) for row in selection.records(settled, columns)):
            lines.write(json.dumps(_line(row, task, created, model)).encode() + b"\n")
    return selection.counts(target)


def _line(row: dict[str, Any], task: str, created: int, model: str) -> dict[str, Any]:
    name, info = hash_values(row["row_id"], task), row[f"{task}_info"]
    response, error = None, _SKIPPED if was_skipped(info) else info["error"]
    if not error:
        shape = _response if str(row.get("url")).endswith("/responses") else _chat_completion
        response = {
            "status_code": 200,
            "request_id": name,
            "body": shape(name, info.get("text") or row[task], info, created, model),
        }
    custom_id = None if row["custom_id"] is None else str(row["custom_id"])
    return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": error}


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
