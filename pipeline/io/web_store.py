"""Files on a web server, which need not serve ranges and may be as slow as it likes while it keeps sending."""

import asyncio
import contextlib
import io
import tempfile
from typing import IO, Any

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from pipeline.io.failures import check_arrived

STEP_BYTES = 64 << 10  # so many must arrive in each `patience`


class WebStore(HTTPFileSystem):
    def __init__(self, patience: float, encoded: bool) -> None:
        super().__init__(encoded=encoded, client_kwargs={"trust_env": True, "timeout": aiohttp.ClientTimeout()})
        self._patience = patience

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        try:
            return await super()._info(url, timeout=aiohttp.ClientTimeout(total=self._patience))
        except FileNotFoundError as error:  # fsspec calls a URL missing whatever went wrong with it
            raise self._too_slow() if isinstance(error.__cause__, TimeoutError) else error.__cause__ or error from None

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        await self._copy(url, copy := io.BytesIO(), end)
        return copy.getvalue()[start:end]

    def download(self, url: str) -> IO[bytes]:
        """A temporary copy of the whole file."""
        with contextlib.ExitStack() as cleanup:
            copy = cleanup.enter_context(tempfile.TemporaryFile())
            size = self.info(url)["size"]
            sync(self.loop, self._copy, url, copy)
            check_arrived(copy.tell(), size or 0)
            copy.seek(0)
            cleanup.pop_all()
        return copy

    async def _copy(self, url: str, copy: IO[bytes], enough: int | None = None) -> None:
        session = await self.set_session()
        try:
            async with asyncio.timeout(self._patience) as limit, session.get(self.encode_url(url)) as reply:
                reply.raise_for_status()
                async for chunk in reply.content.iter_any():
                    copy.write(chunk)
                    if enough is not None and copy.tell() >= enough:
                        return
                    if copy.tell() % STEP_BYTES < len(chunk):
                        limit.reschedule(self.loop.time() + self._patience)
        except TimeoutError:
            raise self._too_slow() from None
        if not copy.tell() and reply.content_length is None:
            raise ConnectionError("the download is empty, and the server does not say that the file is")

    def _too_slow(self) -> ConnectionError:
        return ConnectionError(f"less than {STEP_BYTES >> 10} KiB came in input.http_timeout ({self._patience:g} s)")
