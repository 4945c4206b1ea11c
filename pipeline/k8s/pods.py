"""The Ray cluster of one run: a head that computes nothing, and worker groups that start at zero."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from pipeline.config.nodes import GPU_NODES, NODE_SETTINGS, ROLE_LABEL
from pipeline.k8s.options import Options
from pipeline.k8s.sizing import GpuGroup

Object = dict[str, Any]

DEFAULT_SECRET = "mmpipe-credentials"
CACHE = "/cache"

_USER = 2000  # `vllm` in vLLM's image
_GPU = "nvidia.com/gpu"
_NO_PRIVILEGES = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_ENCODER_DISK_GIB = 10
_CPU_DISK_GIB = 1  # tokenizers and configurations

# Ray's autoscaler calls the API server from our image, so it needs the same allowance as tick.py.
_AUTOSCALER = (
    "python -c 'import urllib3.util.ssl_ as tls; tls.VERIFY_X509_STRICT = 0; "
    "from ray.scripts.scripts import main; main()' ${KUBERAY_GEN_AUTOSCALER_START_CMD#ray}"
)


def cluster_spec(groups: Sequence[GpuGroup], engine_disk: int, options: Options) -> Object:
    head_settings = {
        GPU_NODES: ",".join(f"{group.pods}x{group.gpus}" for group in groups),
        "RAY_JOB_STOP_WAIT_TIME_S": "60",
    }
    head = _ray_pod("ray-head", options, cpus=2, gib=8, settings=head_settings)
    head["spec"]["automountServiceAccountToken"] = True  # for the autoscaler, even if the account says otherwise
    gpus = sum(group.pods * group.gpus for group in groups)
    return {
        "rayVersion": metadata.version("ray"),
        "authOptions": {"mode": "token"},  # Ray does not start without a token, and this has KubeRay make one
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {
            "version": "v2",
            "idleTimeoutSeconds": 300,
            "args": [_AUTOSCALER],
            "securityContext": _NO_PRIVILEGES,
        },
        "headGroupSpec": {
            "labels": {ROLE_LABEL: "head"},
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
            "template": head,
        },
        "workerGroupSpecs": [
            _workers(
                "cpu",
                max(2, gpus),
                {"num-gpus": "0"},
                _ray_pod("ray-worker", options, cpus=8, gib=24, settings=NODE_SETTINGS),
            ),
            *(_gpu_workers(group, engine_disk, options) for group in groups),
        ],
    }


def helper_pod(name: str, options: Options, **container: Any) -> Object:
    """A pod that starts something and waits for it."""
    resources = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}}
    return _pod(name, options, container | {"resources": resources})


def _workers(name: str, pods: int, start: dict[str, str], template: Object, role: str | None = None) -> Object:
    group: Object = {"groupName": name, "replicas": 0, "minReplicas": 0, "maxReplicas": pods}
    if role:
        group["labels"] = {ROLE_LABEL: role}
    return group | {"rayStartParams": start, "template": template}


def _gpu_workers(group: GpuGroup, engine_disk: int, options: Options) -> Object:
    gib, disk = (24, _ENCODER_DISK_GIB) if group.role == "encoder" else (40 * group.gpus, engine_disk)
    template = _ray_pod("ray-worker", options, cpus=6 * group.gpus, gib=gib, disk=disk, gpus=group.gpus)
    # With no CPUs to offer Ray, these pods are never started for indexing.
    return _workers(group.role or "gpu", group.pods, {"num-cpus": "0"}, template, group.role)


def _ray_pod(
    name: str,
    options: Options,
    cpus: int,
    gib: int,
    disk: int = _CPU_DISK_GIB,
    gpus: int = 0,
    settings: dict[str, str] | None = None,
) -> Object:
    amounts = {"cpu": str(cpus), "memory": f"{gib}Gi"} | ({_GPU: str(gpus)} if gpus else {})
    settings = {"XDG_CACHE_HOME": CACHE, "HF_HOME": f"{CACHE}/huggingface"} | (settings or {})
    if not gpus:  # CUDA images ask the container runtime for all of a node's cards
        settings["NVIDIA_VISIBLE_DEVICES"] = "void"
    volumes: dict[str, Object] = {
        "/dev/shm": {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": f"{gib // 2}Gi"}},
        CACHE: {"name": "model-cache", "emptyDir": {}},
    }
    claims = list(options.mounts.values())
    for path, claim in options.mounts.items():
        volumes[path] = {"name": f"claim-{claims.index(claim)}", "persistentVolumeClaim": {"claimName": claim}}
    # With no limit, since a pod that passes one is evicted.
    storage = {} if CACHE in options.mounts else {"ephemeral-storage": f"{disk}Gi"}
    container = {
        "env": [{"name": variable, "value": value} for variable, value in settings.items()],
        "envFrom": [{"secretRef": {"name": options.secret or DEFAULT_SECRET, "optional": options.secret is None}}],
        "resources": {"requests": amounts | storage, "limits": amounts},
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
    }
    pod = _pod(name, options, container)
    pod["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": "8080"}
    pod["spec"]["volumes"] = list({volume["name"]: volume for volume in volumes.values()}.values())
    if gpus:
        pod["spec"]["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    if options.service_account:
        pod["spec"]["serviceAccountName"] = options.service_account
        pod["metadata"]["labels"]["azure.workload.identity/use"] = "true"  # the other clouds need no label
    return pod


def _pod(name: str, options: Options, container: Object) -> Object:
    secrets = [{"name": secret} for secret in dict.fromkeys(options.pull_secrets)]
    return {
        "metadata": {"labels": {"mmpipe/job": options.name}},
        "spec": {
            "restartPolicy": "Never",
            "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT to a URL, which stops vLLM
            **({"imagePullSecrets": secrets} if secrets else {}),
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _USER,
                "fsGroup": _USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{"name": name, "image": options.image, **container, "securityContext": _NO_PRIVILEGES}],
        },
    }
