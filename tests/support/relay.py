"""Stands between S3 clients and a server on loopback, and fails on demand in the ways that a store does."""

import asyncio
import re
import threading
from contextlib import contextmanager

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


def _refusal(status, code, method):
    body = b"" if method == b"HEAD" else f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return f"HTTP/1.1 {status} {code}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body


class Relay:
    """Set `fault` to one of these. `hits` counts the requests that met it, but for those of the lease.

    `outage` cuts the connection, `lost_reply` does so once the server has done what was asked, `throttle` answers
    SlowDown, and `full_disk` refuses to store anything.
    """

    def __init__(self, port):
        self.port, self.fault, self.hits, self.url = port, None, 0, None

    async def serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        loses_reply = False

        async def requests():
            nonlocal loses_reply
            while data := await from_client.read(1 << 16):
                request = _REQUEST.match(data)
                if request and (fault := self.fault) and (fault != "full_disk" or request[1] == b"PUT"):
                    self.hits += b"lease" not in request[2]
                    if fault == "outage":
                        return
                    if not (loses_reply := fault == "lost_reply"):
                        status = (503, "SlowDown") if fault == "throttle" else (507, "InsufficientStorage")
                        to_client.write(_refusal(*status, request[1]))
                        while await from_client.read(1 << 16):  # the rest of its body
                            pass
                        return
                to_server.write(data)

        async def replies():
            while (data := await from_server.read(1 << 16)) and (not loses_reply or data[9:12] == b"100"):
                to_client.write(data)

        halves = [asyncio.create_task(half()) for half in (requests, replies)]
        try:
            await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for half in halves:
                half.cancel()
            await asyncio.gather(*halves, return_exceptions=True)  # a client that is killed resets its connection
            to_client.close()
            to_server.close()


@contextmanager
def relay_to(url):
    relay, listening = Relay(int(url.rpartition(":")[2])), threading.Event()
    loop, ended = None, asyncio.Event()

    async def listen():
        nonlocal loop
        loop, server = asyncio.get_running_loop(), await asyncio.start_server(relay.serve, "127.0.0.1", 0)
        relay.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        listening.set()
        await ended.wait()
        server.close()

    threading.Thread(target=asyncio.run, args=(listen(),), daemon=True).start()
    listening.wait()
    try:
        yield relay
    finally:
        loop.call_soon_threadsafe(ended.set)
