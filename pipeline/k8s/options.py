"""What a manifest needs besides the job, checked against the rules that KubeRay's controller applies."""

import re
import zoneinfo
from dataclasses import dataclass

from pipeline.errors import ConfigError
from pipeline.io.keys import hash_values

# A RayCronJob's limit. It leaves room for a tick's suffix within a RayJob's 47.
NAME_LENGTH = 36
_ACCOUNT_LENGTH = 50

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DESCRIPTOR = r"@(yearly|annually|monthly|weekly|daily|midnight|hourly|every (\d+[hms])+)"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_FIELDS = (
    ("minute", 0, 59, ()),
    ("hour", 0, 23, ()),
    ("day", 1, 31, ()),
    ("month", 1, 12, _MONTHS),
    ("weekday", 0, 6, _WEEKDAYS),
)


@dataclass(frozen=True)
class Options:
    name: str
    image: str
    schedule: str | None = None
    time_zone: str | None = None
    node_gpus: int = 8
    deadline_hours: float = 24
    secret: str | None = None
    service_account: str | None = None
    volumes: tuple[str, ...] = ()  # CLAIM:PATH
    pull_secrets: tuple[str, ...] = ()
    cache_gib: int | None = None

    def __post_init__(self) -> None:
        if len(self.name) > NAME_LENGTH or not re.fullmatch(f"(?=[a-z]){_LABEL}", self.name):
            raise ConfigError(
                f"--name must be at most {NAME_LENGTH} lower-case letters, digits and dashes, from a letter to a "
                f"letter or digit, such as {name_from(self.name)}."
            )
        if not re.fullmatch(r"\w[\w./:@-]*", self.image, re.ASCII) or "://" in self.image:
            raise ConfigError("--image must be an image's name, such as registry.example.com/mmpipe:1.")
        if self.node_gpus < 1:
            raise ConfigError("--node-gpus must be 1 or more.")
        if self.cache_gib is not None and self.cache_gib < 1:
            raise ConfigError("--cache-gib must be 1 or more.")
        if not 1 <= self.deadline_hours * 3600 < 2**31:
            raise ConfigError("--deadline-hours must be above 0 and below 596,000.")
        names = [("--secret", self.secret), ("--service-account", self.service_account)]
        names += [("--volume", claim) for claim in self.mounts.values()]
        names += [("--pull-secret", secret) for secret in self.pull_secrets]
        for flag, name in names:
            if name is not None and (len(name) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name)):
                raise ConfigError(f"{flag} takes an object's name: lower-case letters, digits, dashes and dots.")
        if (account := self.service_account) and (len(account) > _ACCOUNT_LENGTH or account[0].isdigit()):
            raise ConfigError(
                f"--service-account must start with a letter and have at most {_ACCOUNT_LENGTH} characters: "
                "KubeRay changes any other name, and the head would be left without an account."
            )
        if self.schedule is not None:
            _check_schedule(self.schedule)
        if self.time_zone is not None:
            if self.schedule is None:
                raise ConfigError("--time-zone needs --schedule.")
            if (zones := zoneinfo.available_timezones()) and self.time_zone not in zones:
                raise ConfigError(f"--time-zone must be a name such as Europe/Paris, not {self.time_zone!r}.")

    @property
    def mounts(self) -> dict[str, str]:
        """Each mount path's claim."""
        mounts: dict[str, str] = {}
        for volume in self.volumes:
            claim, _, path = volume.partition(":")
            path = path.rstrip("/")
            if not path.startswith("/") or ":" in path or path in mounts:
                raise ConfigError(f"--volume takes CLAIM:/PATH, each path once, not {volume!r}.")
            mounts[path] = claim
        return mounts


def name_from(text: str) -> str:
    """A valid name. Long texts that start alike still get different ones."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"mmpipe-{name or hash_values(text)[:6]}"
    if len(name) > NAME_LENGTH:
        name = f"{name[: NAME_LENGTH - 7].rstrip('-')}-{hash_values(text)[:6]}"
    return name


def _check_schedule(schedule: str) -> None:
    if "TZ" in schedule:
        raise ConfigError("--schedule cannot hold a time zone: pass --time-zone.")
    if re.fullmatch(_DESCRIPTOR, schedule):
        return
    fields = schedule.lower().split()
    if len(fields) != len(_FIELDS):
        raise ConfigError(f"--schedule takes five cron fields, such as '0 2 * * *', or @daily, not {schedule!r}.")
    for field, (name, low, high, words) in zip(fields, _FIELDS, strict=True):
        numbers = {word: low + place for place, word in enumerate(words)}
        for part in field.split(","):
            match = re.fullmatch(r"(?:[*?]|([0-9]+|[a-z]+)(?:-([0-9]+|[a-z]+))?)(?:/0*[1-9][0-9]*)?", part)
            ends = (
                [int(end) if end.isdigit() else numbers.get(end, -1) for end in match.groups() if end] if match else []
            )
            if not match or [low, *ends, high] != sorted([low, *ends, high]):
                raise ConfigError(f"--schedule has {part!r} for the {name}, which runs from {low} to {high}.")
