"""Print KubeRay manifests that run the job, once or on a schedule."""

import argparse
import json
import sys
from pathlib import Path

from pipeline.cli.shared import add_job, job_of
from pipeline.errors import ConfigError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    add = parser.add_argument
    add("--image", required=True, help="an image with mmpipe and vLLM, as k8s/Dockerfile builds")
    add("--schedule", metavar="CRON", help="print a RayCronJob with this schedule")
    add("--time-zone", metavar="ZONE", help="the schedule's time zone; by default the controller's")
    add("--plain-cronjob", action="store_true", help="print a CronJob, which needs no KubeRay feature gate")
    add("--name", help="the Kubernetes objects' name; by default it comes from the job file's")
    add("--node-gpus", metavar="N", type=int, default=8, help="the most GPUs that one pod can get (8)")
    add("--deadline-hours", metavar="H", type=float, default=24, help="stop a run after this many hours (24)")
    add("--secret", metavar="NAME", help="a Secret of environment variables (mmpipe-credentials, if it exists)")
    add("--service-account", metavar="NAME", help="an existing account for the pods, for workload identity")
    add("--pull-secret", metavar="NAME", action="append", default=[], help="a Secret that lets pods pull the image")
    add("--cache-gib", metavar="N", type=int, help="the disk for models in an engine's pod (20 for each GPU and model)")
    add(
        "--volume", metavar="CLAIM:PATH", action="append", default=[], help="mount a volume; one at /cache keeps models"
    )
    add("--kustomize", metavar="DIR", help="write a Kustomize base and overlays there, and print nothing")


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    from pipeline.k8s import kustomize, manifests
    from pipeline.k8s.options import Options, name_from

    options = Options(
        name=name_from(Path(arguments.job or "mmpipe").stem) if arguments.name is None else arguments.name,
        image=arguments.image,
        schedule=arguments.schedule,
        time_zone=arguments.time_zone,
        node_gpus=arguments.node_gpus,
        deadline_hours=arguments.deadline_hours,
        secret=arguments.secret,
        service_account=arguments.service_account,
        volumes=tuple(arguments.volume),
        pull_secrets=tuple(arguments.pull_secret),
        cache_gib=arguments.cache_gib,
    )
    if arguments.kustomize:
        try:
            kustomize.write_tree(job, options, Path(arguments.kustomize))
        except OSError as error:
            raise ConfigError(f"--kustomize {arguments.kustomize} cannot be written: {error.strerror}.") from None
    else:
        objects = manifests.render(job, options, arguments.plain_cronjob)
        whole = objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects}
        print(json.dumps(whole) if arguments.json else manifests.to_yaml(*objects).rstrip("\n"))
    for note in manifests.advice(job, options):
        print(f"mmpipe: {note}", file=sys.stderr)
