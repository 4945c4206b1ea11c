"""What a store's error means, and trying again after those that may pass."""

import contextlib
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pipeline.io.uris import redact

T = TypeVar("T")

LONGEST_WAIT = 600.0  # seconds; a server that asks for more is left to the next run

# S3 gives these with status 400.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "Throttling", "RequestLimitExceeded")
_LASTING_ERRORS = {
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError", "FileExpired"),
    *("ClientAuthenticationError", "NonRetryableError", "TooManyRedirects", "OfflineModeIsEnabled"),
}


class StorageError(OSError):
    """A store failed, and trying again did not help. The message holds no secret."""

    transient = False  # an outage, as opposed to a refusal
    wait = 0.0  # the seconds for which the store asked to be left alone


def is_outage(error: BaseException) -> bool:
    return isinstance(error, StorageError) and error.transient


def with_retries(
    action: Callable[[], T],
    attempts: int,
    delay: float,
    worth_it: Callable[[Any], bool],
    least: Callable[[Any], float] = lambda error: 0,
) -> T:
    """Try again after each error that is `worth_it`. The delay doubles and varies, but is the error's `least`."""
    import tenacity

    backoff = tenacity.wait_exponential(delay) + tenacity.wait_random(-delay / 2, delay / 2)

    def wait(state: Any) -> float:
        return max(backoff(state), least(state.outcome.exception()))

    stop, retry = tenacity.stop_after_attempt(attempts), tenacity.retry_if_exception(worth_it)
    return tenacity.Retrying(wait=wait, stop=stop, retry=retry, reraise=True)(action)


def translate(uri: str, error: Exception) -> OSError:
    """One error for a cause, whichever client met it."""
    status = http_status(error)
    for kind in (FileNotFoundError, FileExistsError, IsADirectoryError):
        if isinstance(error, kind):
            return kind(redact(uri))
    if status in (404, 410):
        return FileNotFoundError(redact(uri))
    if _is_unknown_account(error):
        return StorageError(f"{redact(uri)}: there is no such storage account ({redact(str(error))})")
    failure = StorageError(f"{redact(uri)}: {redact(str(error)) or type(error).__name__}")
    failure.transient = _may_pass(error, status)
    failure.wait = asked_wait(getattr(getattr(error, "response", error), "headers", None) or {})
    return failure


def http_status(error: BaseException) -> int | None:
    """The HTTP status behind a client's error, if it has one."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for holder, name in ((cause, "status"), (response, "status_code"), (cause, "code")):
            if isinstance(status := getattr(holder, name, None), int) and status >= 100:
                return status
        if isinstance(cause, OSError) and str(cause).startswith("Forbidden: "):  # all that gcsfs keeps of a 403
            return 403
    return None


def is_busy(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds in `Retry-After`, or else until a spent `RateLimit` is renewed."""
    import urllib3

    with contextlib.suppress(KeyError, urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return urllib3.Retry().parse_retry_after(headers["Retry-After"])
    spent = re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    return int(spent[1]) if spent else 0


def check_arrived(arrived: int, expected: int) -> None:
    """A connection that closes early looks like the end of the file."""
    if arrived < expected:
        raise ConnectionError(f"the download ended after {arrived:,} of {expected:,} bytes")


def _may_pass(error: Exception, status: int | None) -> bool:
    if status is not None and status >= 400:
        replies = (getattr(cause, "response", None) for cause in _causes(error))
        code = next((reply.get("Error", {}).get("Code") for reply in replies if isinstance(reply, dict)), None)
        return is_busy(status) or status == 409 or str(code).startswith(_PASSING_CODES)
    return type(error).__name__ not in _LASTING_ERRORS and not isinstance(
        error, PermissionError | ValueError | TypeError | NotImplementedError
    )


def _is_unknown_account(error: Exception) -> bool:
    """Each Azure account is a host name of its own."""
    return ".blob.core." in str(error) and any(
        isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME for cause in _causes(error)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
