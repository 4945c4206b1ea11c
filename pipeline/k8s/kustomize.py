"""A Kustomize base and three overlays, which build to what `manifests.render` gives."""

from pathlib import Path

from pipeline.config.job import Job
from pipeline.errors import ConfigError
from pipeline.k8s import manifests
from pipeline.k8s.entrypoint import SKIP_IF_BUSY
from pipeline.k8s.options import Options
from pipeline.k8s.pods import Object

_HEADER = "# Written by `mmpipe k8s --kustomize`, which overwrites it. Put changes in an overlay of your own.\n"
_FLAG = "mmpipe/tick-flag"


def write_tree(job: Job, options: Options, folder: Path) -> None:
    if options.schedule is None:
        raise ConfigError("--kustomize needs --schedule, for the two scheduled overlays.")
    to_cron: list[Object] = [
        *({"op": "remove", "path": f"/spec/{key}"} for key in manifests.SHUTDOWN),
        {"op": "add", "path": "/spec/deletionStrategy", "value": manifests.DELETION},
        {"op": "move", "from": "/spec", "path": "/jobTemplate"},
        {"op": "add", "path": "/spec", "value": manifests.timing(options)},
        {"op": "move", "from": "/jobTemplate", "path": "/spec/jobTemplate"},
        {"op": "replace", "path": "/kind", "value": "RayCronJob"},
    ]
    files = {
        "base/kustomization.yaml": [_kustomization("rayjob.yaml")],
        "base/rayjob.yaml": [manifests.ray_job(job, options)],
        "overlays/rayjob/kustomization.yaml": [_kustomization("../../base")],
        **_scheduled("raycronjob", to_cron, "spec.jobTemplate.entrypoint"),
        **_scheduled(
            "cronjob", [{"op": "add", "path": "/spec/suspend", "value": True}], "spec.entrypoint", "cron.yaml"
        ),
        "overlays/cronjob/cron.yaml": manifests.launcher(options),
    }
    for name, documents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(_HEADER + manifests.to_yaml(*documents), encoding="utf-8")


def _scheduled(overlay: str, patch: list[Object], entrypoint: str, *resources: str) -> dict[str, list]:
    """Kustomize can add a word to the base's entrypoint only by copying it from a field, hence the annotation."""
    note = {"op": "add", "path": "/metadata/annotations/" + _FLAG.replace("/", "~1"), "value": SKIP_IF_BUSY}
    ray = {"group": "ray.io"}
    append = {
        "source": ray | {"fieldPath": f"metadata.annotations.{_FLAG}"},
        "targets": [{"select": ray, "fieldPaths": [entrypoint], "options": {"delimiter": " ", "index": 1_000_000}}],
    }
    kustomization = _kustomization("../../base", *resources) | {
        "patches": [{"path": "patch.yaml", "target": {"kind": "RayJob"}, "options": {"allowKindChange": True}}],
        "replacements": [append],
    }
    return {
        f"overlays/{overlay}/kustomization.yaml": [kustomization],
        f"overlays/{overlay}/patch.yaml": [[note, *patch]],
    }


def _kustomization(*resources: str) -> Object:
    return {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": list(resources)}
