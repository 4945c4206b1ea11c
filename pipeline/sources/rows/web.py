"""Fetch the URLs that rows hold, from public addresses only unless the job allows others."""

import contextlib
import fnmatch
import http.client
import io
import ipaddress
import re
import socket
import threading
import time
import urllib.request
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urljoin

import urllib3
from urllib3.connection import HTTPConnection

from pipeline import __version__
from pipeline.config.input import InputConfig
from pipeline.errors import RowError
from pipeline.io.failures import LONGEST_WAIT, asked_wait, is_busy, with_retries

ATTEMPTS = 3
FIRST_DELAY = 0.5  # seconds
MAX_REDIRECTS = 8
GIVE_UP_AFTER = 32  # URLs in a row that get no reply from one host

_LAST_BYTES = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a whole JPEG and PNG, which need not be decoded twice
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_PRIVATE_NAME = re.compile(r"[^.]*|.*\.(internal|local|localhost|localdomain|lan|home|corp|intranet|private|svc|arpa)")
_quiet_until: dict[str, float] = {}  # Retry-After holds for every request of this process to the host


class _Retry(Exception):
    def __init__(self, reason: str, wait: float = 0, replied: bool = True) -> None:
        super().__init__(reason)
        self.wait = wait
        self.replied = replied


class _Host:
    def __init__(self, name: str, connections: int) -> None:
        self.slots = threading.Semaphore(connections)
        self.unanswered = 0
        self.waiting_since: float | None = None
        self._name = name

    def hold_back(self, seconds: float) -> None:
        _quiet_until[self._name] = max(_quiet_until.get(self._name, 0), time.monotonic() + seconds)

    def wait(self) -> None:
        while (left := _quiet_until.get(self._name, 0) - (now := time.monotonic())) > 0:
            self.waiting_since = since = self.waiting_since or now
            if now + left > since + LONGEST_WAIT:
                raise RowError("fetch_failed", f"its host asks for a pause of {left:,.0f} s", transient=True)
            time.sleep(left)


class _Deadline(io.RawIOBase):
    """A socket's time-out starts again with every byte. This one is for the whole reply, headers and all."""

    def __init__(self, source: Any, seconds: float) -> None:
        self._source = source
        self._end = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if time.monotonic() > self._end:
            raise TimeoutError
        return self._source.readinto(target)

    def close(self) -> None:
        self._source.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Deadline(self.fp.detach(), sock.gettimeout() or 0))


class UrlFetcher:
    """Safe to share between threads."""

    def __init__(self, config: InputConfig, max_bytes: int, check: Callable[[bytes], object] = len) -> None:
        """`check` decodes a reply that may have been cut, and raises what a row would."""
        self._config = config
        self._max_bytes = max_bytes
        self._check = check
        self._unresolved: set[str] = set()  # names that only the proxy can look up
        self._hosts: dict[str, _Host] = {}
        self._proxies = urllib.request.getproxies_environment()
        self._managers: dict[str | None, urllib3.PoolManager] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for manager in self._managers.values():
            manager.clear()

    def get(self, url: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            reply = self._get_with_retries(url)
            if isinstance(reply, bytes):
                return reply
            url = reply
        raise RowError("fetch_failed", f"it redirects more than {MAX_REDIRECTS} times")

    def _get_with_retries(self, url: str) -> bytes | str:
        try:
            target = urllib3.util.parse_url(url)
        except ValueError:
            raise RowError("fetch_failed", "it is not a valid URL") from None
        if target.scheme not in ("http", "https") or not target.host:
            raise RowError("not_allowed", "it does not lead to an http or https address")
        host = self._hosts.setdefault(target.netloc or "", _Host(target.netloc or "", self._config.http_per_host))
        if host.unanswered >= GIVE_UP_AFTER:
            raise RowError("fetch_failed", "its host is not replying", transient=True)

        def attempt() -> bytes | str:
            with host.slots:
                host.wait()
                try:
                    return self._get_once(target)
                except _Retry as retry:
                    if retry.wait:
                        host.hold_back(retry.wait)
                    raise

        try:
            reply = with_retries(attempt, ATTEMPTS, FIRST_DELAY, _is_worth_retrying)
        except _Retry as retry:
            host.unanswered = 0 if retry.replied else host.unanswered + 1
            raise RowError("fetch_failed", str(retry), transient=True) from None
        host.unanswered, host.waiting_since = 0, None
        return reply

    def _get_once(self, target: urllib3.util.Url) -> bytes | str:
        """The body, or the address that the server points to."""
        timeout = self._config.http_timeout
        url = target._replace(auth=None, fragment=None).url
        headers = urllib3.make_headers(
            user_agent=f"mmpipe/{__version__}", basic_auth=target.auth and unquote(target.auth)
        )
        response = None
        try:
            response = self._manager(target).urlopen(
                "GET", url, headers=headers, redirect=False, retries=False, preload_content=False, timeout=timeout
            )
            if location := response.get_redirect_location():
                return _follow(target, location)
            if is_busy(response.status):
                raise _Retry(f"the server replied {response.status}", asked_wait(response.headers))
            if response.status != 200:
                raise RowError("fetch_failed", f"the server replied {response.status}")
            body = bytearray()
            length = getattr(response, "length_remaining", None)
            too_large = (length or 0) > self._max_bytes
            while not too_large and (chunk := response.read1(1 << 18, decode_content=True)):
                body += chunk
                too_large = len(body) > self._max_bytes
            if too_large:
                raise RowError("too_large", f"it is larger than media.max_bytes ({self._max_bytes:,})")
            if not body:
                raise _Retry("the reply is empty")
            if length is None and not response.headers.get("Content-Type", "").startswith("text/html"):
                self._check_whole(bytes(body))
            return bytes(body)
        except (TimeoutError, urllib3.exceptions.ReadTimeoutError):
            raise _Retry(f"it took longer than input.http_timeout ({timeout:g} s)", replied=False) from None
        except urllib3.exceptions.SSLError as error:
            raise RowError("fetch_failed", f"the secure connection failed ({error})", transient=True) from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause = error.args[-1] if error.args else error
            raise _Retry(f"the connection failed ({cause})", replied=False) from None
        except ValueError:
            raise RowError("fetch_failed", "it is not a valid URL, or redirects to one") from None
        finally:
            if response is not None:
                if not response.isclosed():  # type: ignore[attr-defined]
                    response.close()
                response.release_conn()

    def _check_whole(self, body: bytes) -> None:
        """Only its contents tell whether a reply of no stated length ended early, here or behind a proxy."""
        if body.endswith(_LAST_BYTES):
            return
        try:
            with self._lock:
                self._check(body)
        except RowError as error:
            if error.code == "undecodable":
                raise _Retry(f"the reply states no length, and may have been cut: {error}") from None

    def _manager(self, target: urllib3.util.Url) -> urllib3.PoolManager:
        proxy = self._proxies.get(target.scheme or "")
        if proxy and urllib.request.proxy_bypass_environment(target.netloc or ""):  # type: ignore[attr-defined]
            proxy = None
        if proxy:
            self._check_name(target.host or "")
        with self._lock:
            if proxy not in self._managers:
                self._managers[proxy] = self._proxy_manager(proxy) if proxy else self._guarded_manager()
            return self._managers[proxy]

    def _check_name(self, host: str) -> None:
        """A proxy connects, so a name can only be checked beforehand, and by its look where there is no DNS."""
        if host in self._unresolved:
            return
        with contextlib.suppress(socket.gaierror):
            self._resolve(host, 80)
            return
        is_named = any(fnmatch.fnmatchcase(host, rule.lower()) for rule in self._config.allow_hosts)
        if not is_named and (
            _PRIVATE_NAME.fullmatch(name := host.rstrip(".")) or not re.search(r"\.[a-z][^.]*$", name)
        ):
            raise RowError("not_allowed", f"{host} is a private name: add it to input.allow_hosts to fetch from it")
        self._unresolved.add(host)

    def _proxy_manager(self, proxy: str) -> urllib3.PoolManager:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return _timed(urllib3.ProxyManager(address.url, 64, proxy_headers=headers, maxsize=self._config.http_per_host))

    def _guarded_manager(self) -> urllib3.PoolManager:
        """Connects to the very address that was checked, so a name cannot change its answer in between."""

        def connect(connection: HTTPConnection) -> socket.socket:
            *others, last = self._resolve(connection.host, connection.port)
            for address in others:
                try:
                    return socket.create_connection((address, connection.port), self._config.http_timeout / 4)
                except OSError:
                    continue
            return socket.create_connection((last, connection.port), self._config.http_timeout)

        return _timed(urllib3.PoolManager(64, maxsize=self._config.http_per_host), _new_conn=connect)

    def _resolve(self, host: str, port: int) -> list[str]:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        allowed = [each for each in addresses if is_allowed(host, each, self._config.allow_hosts)]
        if not allowed:
            raise RowError(
                "not_allowed",
                f"{host} is a loopback, private or link-local address: add it to input.allow_hosts to fetch from it",
            )
        return allowed


def _timed(manager: urllib3.PoolManager, **overrides: Any) -> urllib3.PoolManager:
    """Give its connections a deadline for each reply, and these methods."""

    def subclass(pool: Any) -> type:
        connection = type("Connection", (pool.ConnectionCls,), {"response_class": _TimedResponse, **overrides})
        return type(pool.__name__, (pool,), {"ConnectionCls": connection})

    manager.pool_classes_by_scheme = {name: subclass(pool) for name, pool in manager.pool_classes_by_scheme.items()}
    return manager


def _follow(source: urllib3.util.Url, location: str) -> str:
    """A password goes along to the same server, or to its secure port, and nowhere else."""
    text = location.encode("latin-1").decode(errors="surrogateescape")  # headers come decoded as Latin-1
    text = re.sub(r"[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", text)
    target = urllib3.util.parse_url(urljoin(source._replace(auth=None).url, text))
    before, after = ((url.scheme, url.port or (443 if url.scheme == "https" else 80)) for url in (source, target))
    if source.host == target.host and (before == after or (before, after) == (("http", 80), ("https", 443))):
        target = target._replace(auth=target.auth or source.auth)
    return target.url


def is_allowed(host: str, address: str, allow_hosts: tuple[str, ...]) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # it may wrap an IPv4 address
        translated = ipaddress.ip_address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    for rule in allow_hosts:
        try:
            if ip in ipaddress.ip_network(rule, strict=False):
                return True
        except ValueError:
            if fnmatch.fnmatchcase(host.lower(), rule.lower()):
                return True
    return ip.is_global and not (ip.is_multicast or ip.is_reserved or getattr(ip, "is_site_local", False))


def _is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, _Retry) and error.wait <= LONGEST_WAIT
