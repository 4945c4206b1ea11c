"""A stand-in for the Hugging Face Hub on loopback, with the routes and headers that its client relies on."""

import contextlib
import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.support.web import serving


class Hub:
    """Holds one repository, `maker/tiny`, as a model and as a data set."""

    def __init__(self):
        self.commits = {}
        self.branches = {}
        self.sent = []  # the name and length of each file, or part of one
        self.serves_ranges = True

    def commit(self, files, branch="main"):
        """Add files to the branch, and return its new commit."""
        commit = hashlib.sha1(repr(list(self.commits)).encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.branches.get(branch), {}) | files
        self.branches[branch] = commit
        return commit

    def answer(self, request):
        address = urlsplit(request.path)
        route = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/maker/tiny(?:/([\w-]+)/([^/]+)/?(.*))?", address.path)
        if not route:
            return request.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        action, revision, path = route[1], route[2] or "main", unquote(route[3] or "")
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return request.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        if action == "resolve" and path in files:
            return self._send(request, commit, path)
        entries = _entries(files) if action in ("tree", "paths-info") else {}
        if action == "resolve" or (path and path not in entries):
            return request.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if action == "tree":
            inside = rf"{re.escape(path)}{'/' if path else ''}{'.+' if 'recursive=true' in address.query else '[^/]+'}"
            value = [entry for name, entry in entries.items() if re.fullmatch(inside, name)]
        elif action == "paths-info":
            value = [entries[name] for name in parse_qs(request.body.decode())["paths"] if name in entries]
        else:
            value = {"id": "maker/tiny", "sha": commit}
        request.reply(200, json.dumps(value).encode())

    def _send(self, request, commit, path):
        body = self.commits[commit][path]
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{blob_id(body)}"'}
        if self.serves_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            status, body = 206 if int(span[1]) < len(body) else 416, body[int(span[1]) : int(span[2]) + 1]
        if request.command == "GET":
            self.sent.append((path, len(body)))
        request.reply(status, body, headers)


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _entries(files):
    folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
    return {name: {"type": "directory", "path": name, "oid": "0"} for name in folders} | {
        name: {"type": "file", "path": name, "size": len(data), "oid": blob_id(data)} for name, data in files.items()
    }


@contextlib.contextmanager
def local_hub(cache):
    """Yields a Hub that this process's client talks to. `env` does the same for another process."""
    hub = Hub()
    with serving(hub.answer) as hub.server, pytest.MonkeyPatch.context() as patch:
        url = hub.server.url
        hub.env = {"HF_ENDPOINT": url, "no_proxy": "127.0.0.1", "HF_TOKEN": "", "MMPIPE_CACHE": f"{cache}/mmpipe"}
        hub.env |= {"HF_HOME": f"{cache}/hf", "HF_HUB_CACHE": f"{cache}/hf"}
        for name, value in hub.env.items():
            patch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HF_HUB_CACHE", f"{cache}/hf")
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        yield hub
