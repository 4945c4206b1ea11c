"""The files that an input, or a zip, was found to hold."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pipeline.io import storage
from pipeline.io.storage import FileInfo
from pipeline.sources.filenames import composed
from pipeline.sources.patterns import Patterns, expand_braces, lineage


@dataclass
class Listing:
    root: str
    exclude: Sequence[str] = ()
    files: dict[str, FileInfo] = field(default_factory=dict)  # by path under the root
    nearby: dict[str, FileInfo] = field(default_factory=dict)  # all that was seen, for sidecars
    hidden: set[str] = field(default_factory=set)  # the topmost names that were passed over as hidden
    unreached: dict[str, OSError] = field(default_factory=dict)  # named files that an outage hid
    others_output: list[str] = field(default_factory=list)  # files that matched, but that another job wrote
    matches: Callable[[str], bool] = lambda name: True  # whether input.uri takes in this path
    whole_folder: bool = False
    named: bool = False  # the user gave each file's name, so none may be passed over

    def is_excluded(self, name: str) -> bool:
        """A pattern may match the path, a folder above it, or any one name in it."""
        if not self.exclude:
            return False
        return any(map(self._excluded.matches, (*lineage(name), *name.split("/"), storage.join(self.root, name))))

    def find(self, name: str) -> str | None:
        """The nearby file of this name, in whichever Unicode normal form it is stored."""
        if name in self.nearby:
            return name
        return None if name.isascii() else self._by_composed_name.get(composed(name))

    @functools.cached_property
    def _by_composed_name(self) -> dict[str, str]:
        return {composed(name): name for name in self.nearby if not name.isascii()}

    @functools.cached_property
    def _excluded(self) -> Patterns:
        patterns = [each.removeprefix("./").rstrip("/") for text in self.exclude for each in expand_braces(text)]
        inside = [storage.absolute(pattern) for pattern in patterns if "/" in pattern]
        anywhere = [pattern[3:] for pattern in patterns if pattern.startswith("**/")]
        return Patterns([*patterns, *inside, *anywhere], fnmatch.translate, "input.exclude")
