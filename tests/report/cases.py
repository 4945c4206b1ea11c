"""A job small enough to count by hand."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.jobs import picture, write_shard

TASKS = {"caption": {"prompt": "Describe it."}, "kind": {"prompt": "Odd or even?", "choices": ["odd", "even", "none"]}}


def write_input(folder):
    """Eleven rows: picture 1 four times, 2 twice, 3 to 6 once each, and a file that is no picture."""
    write_shard(folder / "in/a.parquet", [1, 2, 1, 3])
    write_shard(folder / "in/b.parquet", [4, 1, 5, 2])
    images = [picture(6), b"not a picture", picture(1, "BMP")]
    pq.write_table(pa.table({"number": [6, 0, 1], "image": images}), folder / "in/c.parquet")


def reply(task, row):
    """Picture N gets a caption of N tokens. The engine refuses to caption 3, and 6 is cut short."""
    number = row["input.number"]
    if task == "kind":
        odd = number % 2
        return {"text": "odd" if odd else "even", "probabilities": [0.75, 0.25, 0] if odd else [0.1, 0.9, 0]}
    if number == 3:
        return {"error": {"code": "refused", "message": "No.", "transient": False}}
    reason = "length" if number == 6 else "stop"
    return {"text": f"Picture number{number}", "completion_tokens": number, "finish_reason": reason}
