"""The three ways to launch a job: a RayJob, a RayCronJob, and a CronJob that starts RayJobs."""

import posixpath
from typing import Any

import yaml

from pipeline.config.job import Job
from pipeline.errors import ConfigError
from pipeline.io import storage
from pipeline.k8s.entrypoint import SKIP_IF_BUSY, entrypoint
from pipeline.k8s.options import Options
from pipeline.k8s.pods import CACHE, Object, cluster_spec, helper_pod
from pipeline.k8s.sizing import cache_gib, gpu_groups, pinned

_LAST_SCRAPE_SECONDS = 30  # that a finished job's cluster stays
_DAY = 24 * 3600

SHUTDOWN = {"shutdownAfterJobFinishes": True, "ttlSecondsAfterFinished": _LAST_SCRAPE_SECONDS}

# A RayCronJob keeps every RayJob that it made unless they delete themselves. A job that passes its deadline,
# or never starts, has no jobStatus of FAILED, so failures are matched by the deployment's.
DELETION = {
    "deletionRules": [
        {"policy": policy, "condition": outcome | {"ttlSeconds": seconds}}
        for outcome, kept in (({"jobStatus": "SUCCEEDED"}, _DAY), ({"jobDeploymentStatus": "Failed"}, 7 * _DAY))
        for policy, seconds in (("DeleteCluster", _LAST_SCRAPE_SECONDS), ("DeleteSelf", kept))
    ]
}


def render(job: Job, options: Options, plain_cronjob: bool = False) -> list[Object]:
    if options.schedule is None:
        if plain_cronjob:
            raise ConfigError("--plain-cronjob needs --schedule.")
        return [ray_job(job, options)]
    tick = ray_job(job, options)
    tick["spec"]["entrypoint"] += f" {SKIP_IF_BUSY}"
    if plain_cronjob:
        tick["spec"]["suspend"] = True
        return [tick, *launcher(options)]
    template = {key: value for key, value in tick["spec"].items() if key not in SHUTDOWN}
    spec = timing(options) | {"jobTemplate": template | {"deletionStrategy": DELETION}}
    return [_object("ray.io/v1", "RayCronJob", options.name, spec=spec)]


def ray_job(job: Job, options: Options) -> Object:
    if job.output is None:
        raise ConfigError("The job names no output: pass --output or set output.uri.")
    job = pinned(job)
    spec = {
        "entrypoint": entrypoint(job),
        "backoffLimit": 2,
        "activeDeadlineSeconds": round(options.deadline_hours * 3600),
        "preRunningDeadlineSeconds": 3600,
        **SHUTDOWN,
        "submitterPodTemplate": helper_pod("ray-job-submitter", options),
        "rayClusterSpec": cluster_spec(
            gpu_groups(job, options.node_gpus), options.cache_gib or cache_gib(job), options
        ),
    }
    return _object("ray.io/v1", "RayJob", options.name, spec=spec)


def timing(options: Options) -> Object:
    return {"schedule": options.schedule} | ({"timeZone": options.time_zone} if options.time_zone else {})


def launcher(options: Options) -> list[Object]:
    """A CronJob whose pod copies the suspended RayJob of the same name, and waits for the copy."""
    account = f"{options.name}-tick"
    owner = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['batch.kubernetes.io/{label}']"}}}
        for name, label in (("JOB_NAME", "job-name"), ("JOB_UID", "controller-uid"))
    ]
    pod = helper_pod("tick", options, command=["python", "-m", "pipeline.k8s.tick", options.name], env=owner)
    pod["spec"]["serviceAccountName"] = account
    spec = timing(options) | {
        "concurrencyPolicy": "Forbid",
        "startingDeadlineSeconds": 3600,
        "successfulJobsHistoryLimit": 3,
        "failedJobsHistoryLimit": 3,
        # A later pod waits for the same RayJob, so these retries repeat no work.
        "jobTemplate": {"spec": {"backoffLimit": 3, "ttlSecondsAfterFinished": 7 * _DAY, "template": pod}},
    }
    rbac = "rbac.authorization.k8s.io"
    rule = {"apiGroups": ["ray.io"], "resources": ["rayjobs"], "verbs": ["get", "create"]}
    binding = {
        "roleRef": {"apiGroup": rbac, "kind": "Role", "name": account},
        "subjects": [{"kind": "ServiceAccount", "name": account}],
    }
    return [
        _object("v1", "ServiceAccount", account),
        _object(f"{rbac}/v1", "Role", account, rules=[rule]),
        _object(f"{rbac}/v1", "RoleBinding", account, **binding),
        _object("batch/v1", "CronJob", options.name, spec=spec),
    ]


def advice(job: Job, options: Options) -> list[str]:
    """What the manifest assumes and cannot check."""
    notes = []
    if not (options.cache_gib or CACHE in options.mounts or job.only_dedupes or job.only_embeds):
        notes.append(f"An engine's pod asks for {cache_gib(job)} GiB of disk; larger models need --cache-gib.")
    if account := options.service_account:
        notes.append(f"KubeRay starts no pod until the service account {account} exists.")
    places = {"input.uri": job.input.uri, **dict(zip(("output.uri", "output.state"), job.own_folders, strict=False))}
    for setting, uri in places.items():
        path = posixpath.normpath(uri.removeprefix("file://")) + "/"
        if storage.is_local(uri) and not any(path.startswith(f"{mount}/") for mount in options.mounts):
            notes.append(f"{setting} is a local path that the pods do not share: use a bucket, or pass --volume.")
    return notes


def to_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def _object(version: str, kind: str, name: str, **fields: Any) -> Object:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True  # a patch to one pod must not reach another

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if data.startswith("mmpipe run "):
            style = ">"
        elif data in ("y", "n", "Y", "N"):  # booleans to Kubernetes' YAML, and not to ours
            style = "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
