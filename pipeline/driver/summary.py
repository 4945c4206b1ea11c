"""The figures of a plan or a run, as JSON and in words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from pipeline.engines.base import EngineSpec
from pipeline.stages.group import Work
from pipeline.state.manifest import Entry

_ADVICE = {
    "index": "add CPUs, or set dedupe.by: bytes to skip the first decode",
    "group": "lower run.partition_rows to spread it over more CPUs",
    "loading": "the model's start-up outweighs this much work",
    "fetch": "run nearer the storage, or on more CPUs",
    "prepare": "add CPUs, or lower model.max_pixels or model.max_tiles",
    "encoder": "raise encoder.replicas, or lower model.max_pixels or model.max_tiles",
    "engine": "raise engine.replicas, or lower the tasks' max_tokens",
    "assemble": "lower run.partition_rows to spread it over more CPUs",
}


@dataclass
class Totals:
    """The whole input, whichever run worked on it."""

    _STAGES: ClassVar[tuple[str, ...]] = ("start", "index", "group")

    shards: int = 0
    rows: int = 0
    rows_failed: int = 0
    rows_removed: int = 0  # from the output, since they have left the input
    files_skipped: dict[str, int] = field(default_factory=dict)  # files and archives' members in no row, by suffix
    media_refs: int = 0
    media_unique: int = 0
    requests: int = 0
    requests_unique: int = 0
    tasks: dict[str, dict[str, int]] = field(default_factory=dict)  # by task: skipped, retried, cheap and escalated
    engine: str | None = None  # None when there was nothing to do
    encoder_mode: str | None = None
    shards_failed: dict[str, str] = field(default_factory=dict)  # name to reason
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    error: str | None = None  # what stopped the run before its end

    def count(self, entries: Iterable[Entry], unreadable: Mapping[str, str], skipped: Mapping[str, int]) -> None:
        """`skipped` counts the files that are in no shard."""
        self.shards = self.rows = self.rows_failed = self.media_refs = self.requests = 0
        self.shards_failed, left_out, self.tasks = dict(unreadable), Counter(skipped), {}
        for entry in entries:
            if entry.indexed:
                left_out.update(entry.indexed.skipped)
                self.shards += 1
                self.rows += entry.indexed.rows
                written = (
                    entry.published if entry.published and entry.published.scan_id == entry.indexed.scan_id else None
                )
                self.rows_failed += (written or entry.indexed).rows_failed
                self.media_refs += entry.indexed.media_refs
                self.requests += entry.indexed.requests
                for name, counts in entry.indexed.tasks.items():
                    own = self.tasks.setdefault(name, {})
                    own |= {key: own.get(key, 0) + count for key, count in counts.items()}
                if entry.indexed.damage:
                    self.shards_failed[entry.shard.name] = entry.indexed.damage
        self.files_skipped = dict(left_out.most_common())

    def set_seconds(self, seconds: Mapping[str, float]) -> None:
        """The main stages are listed even if they did not run."""
        self.seconds = dict.fromkeys(self._STAGES, 0.0) | {name: round(value, 2) for name, value in seconds.items()}

    @property
    def failure(self) -> str | None:
        """Why the exit status is 1, if it is."""
        if self.error:
            return self.error
        if self.shards_failed:
            name, reason = next(iter(self.shards_failed.items()))
            return f"{len(self.shards_failed)} shard(s) could not be read in full. {name}: {reason}"
        if self.rows_failed == self.rows:
            return "No row succeeded; `mmpipe status` lists the errors." if self.rows else "The input has no rows."
        return None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"error": self.failure}

    def _table(self, removed: str, media: str, requests: str) -> list[str]:
        skipped = ", ".join(f"{count:,} {kind or 'without a suffix'}" for kind, count in self.files_skipped.items())
        return [
            f"Rows      {self.rows:,} in {self.shards:,} shard(s), {self.rows_failed:,} failed"
            + (f", {self.rows_removed:,} {removed}" if self.rows_removed else ""),
            *([f"Skipped   files that are in no row: {skipped}"] if skipped else []),
            f"Media     {self.media_refs:,} in all, {self.media_unique:,} distinct, {media}",
            f"Requests  {self.requests:,} in all, {self.requests_unique:,} distinct, {requests}",
            *(f"Task      {name}: {_task_counts(**counts)}" for name, counts in self.tasks.items()),
        ]


@dataclass
class Plan(Totals):
    media_to_encode: int = 0
    media_scaled_down: int = 0  # of those, the pictures that the model gets with fewer pixels than they have
    requests_to_generate: int = 0
    requests_waiting: int = 0  # the most further ones, which depend on answers that have yet to come
    prompt_tokens: int = 0
    prompt_tokens_computed: int = 0  # an estimate: what is left once shared prefixes are computed once
    max_completion_tokens: int = 0
    context_length: int = 0
    estimate: dict[str, int] | None = None  # the same figures for all rows, when a sample was taken

    def add(self, work: Sequence[Work], spec: EngineSpec) -> None:
        """Count one model's work."""
        shares = spec.backend == "vllm" and spec.shares_prefixes
        self.context_length = max(self.context_length, spec.context_length)
        for part in work:
            self.media_to_encode += part.media
            self.media_scaled_down += part.scaled_down
            self.requests_to_generate += part.requests
            self.prompt_tokens += part.prompt_tokens
            self.prompt_tokens_computed += part.prompt_tokens - (part.shared_tokens if shares else 0)
            self.max_completion_tokens += part.max_tokens

    def __str__(self) -> str:
        lines = self._table(
            "to remove",
            f"{self.media_to_encode:,} to encode{_saved(self.media_to_encode, self.media_refs)}",
            f"{self.requests_to_generate:,} to generate{_saved(self.requests_to_generate, self.requests)}",
        )
        if self.requests_waiting:
            lines.append(f"Later     up to {self.requests_waiting:,} more requests, which depend on answers")
        if self.media_scaled_down:
            lines.append(f"Scaled    {self.media_scaled_down:,} picture(s) down; see max_pixels and max_tiles")
        lines.append(
            f"Tokens    {self.prompt_tokens:,} in prompts, about {self.prompt_tokens_computed:,} of them to compute, "
            f"at most {self.max_completion_tokens:,} in answers, a context of {self.context_length:,}"
        )
        if self.estimate:
            lines.append(
                "Estimate  {rows:,} rows without sampling: at most {requests_to_generate:,} requests and "
                "{prompt_tokens:,} prompt tokens".format_map(self.estimate)
            )
        return "\n".join(lines)


@dataclass
class Summary(Totals):
    _STAGES = (*Totals._STAGES, "infer", "assemble")

    run_id: str = ""
    stopped: str | None = None  # which cap ended the run before its work was done
    rows_new: int = 0  # that got their result in this run, or another result than they had
    rows_new_failed: int = 0
    media_encoded: int = 0
    requests_generated: int = 0
    requests_failed: int = 0
    requests_reused: int = 0  # of the new rows, served by a stored answer or by another row's
    prompt_tokens: int = 0
    prompt_tokens_computed: int = 0  # those that the engines did not find in their prefix caches
    completion_tokens: int = 0
    engine_loads: int = 0
    engine_idle_seconds: float = 0.0  # the most that an engine had no request, between its first and its last
    busy_seconds: dict[str, float] = field(default_factory=dict)  # what each part of `infer` would take alone
    slowest_stage: str | None = None
    gpu_hours: float = 0.0
    gpu_hours_per_million_rows: float | None = None  # of the new rows
    gpu_hours_saved: float | None = None  # what the reused requests would have taken, at this run's rate
    cost: float | None = None  # these two need run.gpu_hour_price
    cost_saved: float | None = None
    output: str = ""

    def find_rates(self, requests_new: int, price: float | None) -> None:
        """`requests_new` is how many requests the new rows make."""
        made = self.requests_generated + self.requests_failed
        self.requests_reused = max(0, requests_new - made)
        if self.gpu_hours and self.rows_new:
            self.gpu_hours_per_million_rows = 1e6 * self.gpu_hours / self.rows_new
        if self.gpu_hours and made:
            self.gpu_hours_saved = self.gpu_hours * self.requests_reused / made
        if price is not None:
            self.cost, self.cost_saved = price * self.gpu_hours, self.gpu_hours_saved and price * self.gpu_hours_saved

    def find_slowest_stage(self, busy: dict[str, float]) -> None:
        self.busy_seconds = {name: round(seconds, 2) for name, seconds in busy.items()}
        if busy:
            costs = {name: seconds for name, seconds in (self.seconds | busy).items() if name in _ADVICE}
            costs["loading"] = self.seconds["infer"] - sum(busy.values())
            self.slowest_stage = max(costs, key=costs.__getitem__)

    def __str__(self) -> str:
        made = self.requests_generated + self.requests_failed
        lines = self._table(
            "removed",
            f"{self.media_encoded:,} encoded{_saved(self.media_encoded, self.media_refs)}",
            f"{self.requests_generated:,} generated{_saved(made, self.requests)}",
        )
        if self.rows_new != self.rows:
            lines.insert(1, f"New       {self.rows_new:,} row(s) in this run, {self.rows_new_failed:,} failed")
        if self.prompt_tokens:
            lines.append(
                f"Tokens    {self.prompt_tokens:,} in prompts, {self.prompt_tokens_computed:,} computed"
                f"{_saved(self.prompt_tokens_computed, self.prompt_tokens)}, {self.completion_tokens:,} in answers"
            )
        lines.append("Seconds   " + ", ".join(f"{name} {value:.1f}" for name, value in self.seconds.items()))
        if self.slowest_stage:
            lines.append(f"Slowest   {self.slowest_stage}: {_ADVICE[self.slowest_stage]}")
        if self.gpu_hours:
            lines.append(f"GPU       {self._spending()}")
        lines.append(f"Output    {self.output}")
        if self.stopped:
            lines.append(f"Stopped   {self.stopped}")
        return "\n".join(lines)

    def _spending(self) -> str:
        def hours(amount: float, cost: float | None) -> str:
            return f"{amount:,.3f} hours" + ("" if cost is None else f" (cost {cost:,.2f})")

        text = hours(self.gpu_hours, self.cost)
        if self.gpu_hours_per_million_rows:
            text += f", {self.gpu_hours_per_million_rows:,.2f} for a million new rows"
        if self.gpu_hours_saved:
            text += f"; reuse saved about {hours(self.gpu_hours_saved, self.cost_saved)}"
        return text


def _task_counts(skipped: int, retried: int = 0, cheap: int = 0, escalated: int = 0) -> str:
    parts = [f"{skipped:,} row(s) skipped"] * bool(skipped) + [f"{retried:,} further attempt(s)"] * bool(retried)
    if rows := cheap + escalated:
        parts.append(f"{cheap:,} of {rows:,} rows ({cheap / rows:.0%}) stayed with the small model")
    return ", ".join(parts)


def _saved(done: int, asked: int) -> str:
    return f" ({1 - done / asked:.0%} saved)" if done < asked else ""
