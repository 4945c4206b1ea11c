"""The `run` section of a job."""

from dataclasses import dataclass

from pipeline.config.fields import setting


@dataclass(frozen=True)
class RunConfig:
    update: bool = setting(False, "nothing")
    """Redo an output that was made with other settings, where the run would otherwise be refused."""
    retry_failed: bool = setting(False, "nothing")
    """Try every failed row again, and not only those whose failure was temporary."""
    watch_media: bool = setting(True, "nothing")
    """Notice when a file that a row points at has been replaced, and answer that row again."""
    max_error_rate: float = setting(1.0, "nothing", ge=0, le=1)
    """Fail the run if more than this share of its new rows fail, and stop it early once 100 results show that."""
    max_requests: int | None = setting(None, "nothing", ge=1)
    """Stop once this run has answered so many requests, and leave the rest to the next run."""
    max_gpu_hours: float | None = setting(None, "nothing", gt=0)
    """Stop once this run has held GPUs for so many hours in all, and leave the rest to the next run."""
    gpu_hour_price: float | None = setting(None, "nothing", ge=0)
    """What one GPU costs for an hour, in any currency, so that the summary and the report can give the run's cost."""
    wave_shards: int | None = setting(None, "nothing", ge=1)
    """How many shards (parts of the input) the first round of work takes, by default one a CPU and at least 16."""
    partition_rows: int = setting(250_000, "nothing", ge=1)
    """How many requests go into one partition when they are shuffled to find repeats."""
    queue_mib: int | None = setting(None, "nothing", ge=1)
    """How many MiB of data may wait between stages, where the default grows with the engines and encoders."""
    lease_seconds: float = setting(60.0, "nothing", gt=0)
    """How many seconds the output stays locked after a run on another machine has died."""
    gpu_wait_seconds: float = setting(1800.0, "nothing", gt=0)
    """How many seconds to wait for GPUs that are busy or have yet to start."""
