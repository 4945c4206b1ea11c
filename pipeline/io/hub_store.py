"""Files in a repository on the Hugging Face Hub, which limits calls to its API far more tightly than downloads.

The stock file system lists a file's folder through the API to describe the file, and again to read it.
"""

import functools
import posixpath
import threading
from typing import Any

from fsspec.spec import AbstractBufferedFile
from huggingface_hub import HfApi, HfFileSystem, constants, get_hf_file_metadata, get_session, hf_hub_url, parse_hf_uri
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

_listing = threading.Lock()


class HubStore(HfFileSystem):
    cachable = False

    def info(self, path: str, *_: Any, **__: Any) -> dict[str, Any]:
        file = parse_hf_uri(f"hf://{path}")
        if not file.path_in_repo or not (commit := self._commit(path)):
            return super().info(path)
        with _listing:
            folder = _list(file.type, file.id, commit, posixpath.dirname(file.path_in_repo))
        if file.path_in_repo not in folder:
            raise FileNotFoundError(path)
        return {"name": path, **folder[file.path_in_repo]}

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        span = {"Range": f"bytes={start or 0}-{end - 1}"} if end else {}
        headers, timeout = build_hf_headers() | span, constants.HF_HUB_DOWNLOAD_TIMEOUT
        reply = get_session().get(self.url(path), headers=headers, timeout=timeout)
        if reply.status_code == 416:  # an empty file has no range
            return b""
        hf_raise_for_status(reply)
        return reply.content if reply.status_code == 206 else reply.content[start:end]

    def url(self, path: str) -> str:
        file = parse_hf_uri(f"hf://{path}")
        return hf_hub_url(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision)

    def _open(self, path: str, mode: str = "rb", *_: Any, **options: Any) -> Any:
        if mode != "rb":
            return super()._open(path, mode, **options)
        return AbstractBufferedFile(self, path, cache_type="none")

    def _commit(self, path: str) -> str | None:
        """Where the branch is now. A download's headers say so, even for a folder or a missing file."""
        try:
            return get_hf_file_metadata(self.url(path)).commit_hash
        except HfHubHTTPError as error:
            if isinstance(error, RepositoryNotFoundError) and not isinstance(error, GatedRepoError):
                raise FileNotFoundError(path) from None  # its status may be 401
            if error.response.status_code != 404:
                raise
            return error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)


@functools.lru_cache(1024)
def _list(kind: str, repository: str, commit: str, folder: str) -> dict[str, dict[str, Any]]:
    """A commit never changes, so neither does this."""
    try:
        entries = list(HfApi().list_repo_tree(repository, folder, revision=commit, repo_type=kind))
    except EntryNotFoundError:
        return {}
    return {
        entry.path: {"type": "file", "size": entry.size, "blob_id": entry.blob_id}
        if isinstance(entry, RepoFile)
        else {"type": "directory", "size": 0}
        for entry in entries
    }
