"""Keys name a hub model by its commit. A commit that changes no file that matters keeps the earlier one's name."""

import json
import re
from contextlib import suppress
from functools import cached_property

from pipeline.errors import MmpipeError
from pipeline.io import storage
from pipeline.models.stores import COMMIT, hub_contents
from pipeline.planning.resolved import ResolvedJob
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Manifest


class Commits:
    """The commits that answers are stored under. Each has an empty file, named after it and its contents."""

    def __init__(self, state: StateFolder, stored: Manifest) -> None:
        self._folder = storage.join(state.answers_root, "commits")
        self._own = re.findall(f'"(?:weights|lora)": "({COMMIT})"', json.dumps(stored.settings))
        self._new: dict[str, str] = {}

    def rename(self, resolved: ResolvedJob) -> ResolvedJob:
        """In place, and before any of the job's keys is made."""
        for family in filter(None, (part.model for part in (resolved, *resolved.parts))):
            store = family.checkpoint.store
            store.identity = self._name(store.location, store.identity)
        for task in (task for part in resolved.models for task in part.tasks.values()):
            if task.adapter:
                task.adapter = self._name(str(task.config.lora or task.family.config.lora), task.adapter)
        return resolved

    def save(self) -> None:
        for commit, contents in self._new.items():
            storage.write_bytes(storage.join(self._folder, f"{commit}-{contents}"), b"")

    @cached_property
    def _known(self) -> dict[str, str]:
        return dict(name.partition("-")[::2] for name in storage.list_names(self._folder))

    def _name(self, repository: str, identity: str) -> str:
        contents = None
        with suppress(MmpipeError):  # a model that another tool has cached opens without the hub
            contents = re.fullmatch(COMMIT, identity) and self._contents(repository, identity)
        if not contents:
            return identity
        # The output's own come first, as jobs that share answers may have begun at different commits.
        earlier = [identity] if identity in self._own else [*self._own, *self._known, *self._new]
        name = next((commit for commit in earlier if self._contents(repository, commit) == contents), identity)
        if name not in self._known:
            self._new[name] = contents
        return name

    def _contents(self, repository: str, commit: str) -> str | None:
        return self._known.get(commit) or self._new.get(commit) or hub_contents(repository, commit)
