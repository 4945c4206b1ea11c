"""The pod of a plain CronJob: copy a suspended RayJob, and end as the copy does.

Waiting is what lets the CronJob forbid overlap. The copy belongs to the tick's Job and is deleted with it.
"""

import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_ATTEMPTS = 60  # of one call, while the API server is away


class RayJobs:
    """The RayJobs of the pod's namespace, reached as its service account."""

    def __init__(self, account: Path = _ACCOUNT, pause: float = 10.0) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        namespace = (account / "namespace").read_text().strip()
        self._url = f"https://{server}/apis/ray.io/v1/namespaces/{namespace}/rayjobs"
        self._account, self.pause = account, pause
        trust = ssl.create_default_context(cafile=account / "ca.crt")
        # Python 3.13 wants extensions that many clusters' certificates lack. Signature and name are still checked.
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )

    def get(self, name: str) -> dict[str, Any]:
        return self._call(f"{self._url}/{name}", None)

    def create(self, job: dict[str, Any]) -> None:
        try:
            self._call(self._url, json.dumps(job).encode())
        except urllib.error.HTTPError as error:
            if error.code != 409:  # an earlier pod of this tick made it
                raise

    def _call(self, url: str, body: bytes | None, attempts: int = _ATTEMPTS) -> dict[str, Any]:
        token = (self._account / "token").read_text().strip()  # it is replaced every hour or so
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            with self._opener.open(urllib.request.Request(url, body, headers), timeout=30) as response:
                return json.load(response)
        except OSError as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
            if refused or attempts == 1:
                raise
        time.sleep(self.pause)
        return self._call(url, body, attempts - 1)


def tick(jobs: RayJobs, template: str, owner: str, owner_uid: str) -> int:
    name = f"{template}-{owner_uid[:8]}"
    original = jobs.get(template)
    metadata = {
        "name": name,
        "labels": original["metadata"].get("labels", {}),
        "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": owner, "uid": owner_uid}],
    }
    spec = original["spec"] | {"suspend": False}
    jobs.create({"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": spec})
    shown = None
    while True:
        status = jobs.get(name).get("status", {})
        state = status.get("jobDeploymentStatus") or "New"
        if state != shown:
            print(f"RayJob {name}: {state}. {status.get('message', '')}".strip(), flush=True)
            shown = state
        if state in ("Complete", "Failed", "ValidationFailed"):
            return 0 if (state, status.get("jobStatus")) == ("Complete", "SUCCEEDED") else 1
        time.sleep(jobs.pause)


if __name__ == "__main__":
    try:
        sys.exit(tick(RayJobs(), sys.argv[1], os.environ["JOB_NAME"], os.environ["JOB_UID"]))
    except urllib.error.HTTPError as refusal:
        sys.exit(f"The API server answered {refusal.code}: {refusal.read().decode(errors='replace')}")
