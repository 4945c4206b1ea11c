"""Fetch the URLs that rows hold, from public addresses only unless the job allows others."""

import fnmatch
import ipaddress
import socket
import threading
import time
import urllib.request
from typing import Any
from urllib.parse import unquote, urljoin

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from pipeline import __version__
from pipeline.config.input import InputConfig
from pipeline.errors import RowError
from pipeline.io.remote import with_retries

ATTEMPTS = 3
FIRST_DELAY = 0.5  # seconds
LONGEST_WAIT = 60.0  # a longer Retry-After is left to the next run
MAX_REDIRECTS = 8
GIVE_UP_AFTER = 32  # URLs in a row that get no reply from one host

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class _Retry(Exception):
    def __init__(self, reason: str, wait: float = 0, replied: bool = True) -> None:
        super().__init__(reason)
        self.wait = wait
        self.replied = replied


class _Host:
    def __init__(self, connections: int) -> None:
        self.slots = threading.Semaphore(connections)
        self.quiet_until = 0.0  # Retry-After holds for every request to the host
        self.unanswered = 0


class UrlFetcher:
    """Safe to share between threads."""

    def __init__(self, config: InputConfig, max_bytes: int) -> None:
        self._config = config
        self._max_bytes = max_bytes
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
        host = self._hosts.setdefault(target.netloc or "", _Host(self._config.http_per_host))
        if host.unanswered >= GIVE_UP_AFTER:
            raise RowError("fetch_failed", "its host is not replying", transient=True)

        def attempt() -> bytes | str:
            with host.slots:
                time.sleep(max(0, host.quiet_until - time.monotonic()))
                try:
                    return self._get_once(target)
                except _Retry as retry:
                    if _is_worth_retrying(retry):
                        host.quiet_until = max(host.quiet_until, time.monotonic() + retry.wait)
                    raise

        try:
            reply = with_retries(attempt, ATTEMPTS, FIRST_DELAY, _is_worth_retrying)
        except _Retry as retry:
            host.unanswered = 0 if retry.replied else host.unanswered + 1
            raise RowError("fetch_failed", str(retry), transient=True) from None
        host.unanswered = 0
        return reply

    def _get_once(self, target: urllib3.util.Url) -> bytes | str:
        """The body, or the address that the server points to."""
        timeout = self._config.http_timeout
        deadline = time.monotonic() + timeout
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
                return urljoin(url, location)
            if response.status in (408, 425, 429) or response.status >= 500:
                raise _Retry(f"the server replied {response.status}", _retry_after(response))
            if response.status != 200:
                raise RowError("fetch_failed", f"the server replied {response.status}")
            body = bytearray()
            too_large = (getattr(response, "length_remaining", 0) or 0) > self._max_bytes
            while not too_large and (chunk := response.read1(1 << 18, decode_content=True)):
                body += chunk
                too_large = len(body) > self._max_bytes
                if time.monotonic() > deadline:
                    raise TimeoutError
            if too_large:
                raise RowError("too_large", f"it is larger than media.max_bytes ({self._max_bytes:,})")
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

    def _manager(self, target: urllib3.util.Url) -> urllib3.PoolManager:
        proxy = self._proxies.get(target.scheme or "")
        if proxy and urllib.request.proxy_bypass_environment(target.netloc or ""):  # type: ignore[attr-defined]
            proxy = None
        if proxy:  # it makes the connection, so the name can only be checked beforehand
            self._resolve(target.host or "", target.port or 80)
        with self._lock:
            if proxy not in self._managers:
                self._managers[proxy] = self._proxy_manager(proxy) if proxy else self._guarded_manager()
            return self._managers[proxy]

    def _proxy_manager(self, proxy: str) -> urllib3.PoolManager:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address.url, 64, proxy_headers=headers, maxsize=self._config.http_per_host)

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

        def pool(base: type, connection: type) -> Any:
            return type(
                base.__name__, (base,), {"ConnectionCls": type("Guarded", (connection,), {"_new_conn": connect})}
            )

        manager = urllib3.PoolManager(64, maxsize=self._config.http_per_host)
        manager.pool_classes_by_scheme = {
            "http": pool(urllib3.HTTPConnectionPool, HTTPConnection),
            "https": pool(urllib3.HTTPSConnectionPool, HTTPSConnection),
        }
        return manager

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


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    try:
        return urllib3.Retry().get_retry_after(response) or 0
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0
