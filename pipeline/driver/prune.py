"""Removing state that no current row uses."""

from contextlib import ExitStack

from pipeline.config.run import RunConfig
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.runners import cluster
from pipeline.runners.compaction import merge_answers
from pipeline.runners.logs import logs_to
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import SUFFIX, StateFolder
from pipeline.state.lease import Lease
from pipeline.state.manifest import Indexed, Manifest, open_output


def prune(uri: str) -> dict[str, int]:
    """Holds the lease of every output that shares the answers, and keeps what any of them uses."""
    state, _ = open_output(uri)
    store = AnswerStore(state.answers)
    files = store.files()  # listed first: a job that joins later writes files that we leave alone
    with ExitStack() as stack:
        used: dict[StateFolder, list[Indexed]] = {}
        for user, record in {state: None, **state.sharers()}.items():
            if not storage.list_names(user.root):
                raise ConfigError(
                    f"{user.output} shares these answers and cannot be found, so nothing was pruned: "
                    f"make it reachable, or delete {record} if it is gone for good."
                )
            stack.enter_context(Lease(user, RunConfig.lease_seconds))
            used[user] = _current_index(user)
        stack.enter_context(logs_to(None))
        stack.enter_context(cluster.connected())
        requests = [user.index_file(shard.asked_id) for user, shards in used.items() for shard in shards]
        kept = merge_answers(store, files, RunConfig.partition_rows, requests)
        names = {name + SUFFIX for shard in used[state] for name in shard.table_ids}
        unused = set(storage.list_names(state.path("index"))) - names
        storage.remove([state.path("index", name) for name in unused])
        if not any(shard.retry for shard in used[state]):
            storage.remove_tree(state.path("staging"))
    removed = sum(file.rows for file in files) - kept
    return {"answers_kept": kept, "answers_removed": removed, "tables_removed": len(unused)}


def _current_index(state: StateFolder) -> list[Indexed]:
    entries = Manifest.load(state).entries.values()
    if not entries or not all(entry.indexed and not entry.indexed.waiting for entry in entries):
        raise ConfigError(
            f"{state.output} has shards that are not indexed in full, so the answers that it needs are unknown: "
            "finish its run before pruning."
        )
    return [entry.indexed for entry in entries if entry.indexed]
