"""`mmpipe k8s`. Its flags are declared without importing the rest."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import ConfigError

if TYPE_CHECKING:
    import argparse

    from pipeline.config.job import Job


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", required=True, help="an image with mmpipe and vLLM, as k8s/Dockerfile builds")
    add("--schedule", metavar="CRON", help="print a RayCronJob with this schedule")
    add("--time-zone", metavar="ZONE", help="of the schedule; the default is the controller's")
    add("--plain-cronjob", action="store_true", help="print a CronJob, which needs no KubeRay feature gate")
    add("--name", help="of the objects; the default comes from the job file's name")
    add("--node-gpus", metavar="N", type=int, default=8, help="the most GPUs that one pod can get (8)")
    add("--deadline-hours", metavar="H", type=float, default=24, help="when a run is stopped (24)")
    add("--secret", metavar="NAME", help="a Secret of environment variables (mmpipe-credentials, if it exists)")
    add("--service-account", metavar="NAME", help="the pods' account, for workload identity")
    add("--volume", metavar="CLAIM:PATH", action="append", default=[], help="mount a claim; /cache keeps models")
    add("--kustomize", metavar="DIR", help="write a Kustomize base and overlays there, and print nothing")


def execute(job: Job, arguments: argparse.Namespace) -> None:
    import json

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
