"""The manifests on a real API server, and against the rules of KubeRay's controller."""

import copy
import gzip
import json
import os
import re
import shutil
import ssl
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import yaml

from pipeline.k8s.tick import RayJobs, tick
from tests.ops.api_server import api_server, write_certificates
from tests.ops.support import NIGHTLY, ROOT, SHIPPED, by_kind, groups_of, job_spec, output_of, program, rendered, run
from tests.support.jobs import wait_for

pytestmark = pytest.mark.kubernetes

OVERLAYS = {"rayjob": [], "raycronjob": NIGHTLY, "cronjob": [*NIGHTLY, "--plain-cronjob"]}
DRY_RUN = ("create", "--dry-run=server", "--validate=strict", "-f", "-")


def built(folder):
    return by_kind(output_of(program("kubectl"), "kustomize", folder))


@pytest.fixture(scope="module")
def launches():
    """Each way to launch: the overlays, every shipped job, and every flag at once."""
    found = [built(ROOT / "k8s/overlays" / overlay) for overlay in OVERLAYS]
    every_flag = [ROOT / "conf/smolvlm.yaml", "--name", "x" * 36, "--secret", "y", "--service-account", "n"]
    every_flag += ["--volume", "disk:/cache", "--volume", "disk:/data", "--deadline-hours", "0.5"]
    every_flag += ["--pull-secret", "first", "--pull-secret", "second", "--cache-gib", "5"]
    every_flag += ["--set", "tasks.own={prompt: Why, model: {name: a/large}}"]
    for flags in OVERLAYS.values():
        found += [rendered(*job, *flags) for job in (every_flag, *([path] for path in (ROOT / "conf").glob("*.yaml")))]
    return found


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as started:
        started.must("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "n"}}
        started.must("create", "-f", "-", objects=[account | {"automountServiceAccountToken": False}])
        yield started


def define(server, definitions):
    """Replaces any that an earlier test made."""
    server.must("delete", "--ignore-not-found", "-f", "-", objects=definitions)
    server.must("create", "-f", "-", objects=definitions)
    names = {definition["metadata"]["name"] for definition in definitions}
    wait_for(lambda: names <= set(server.kubectl("api-resources", "-o", "name").stdout.split()))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_builds_to_what_the_command_prints(tmp_path, overlay):
    rendered(*SHIPPED, *NIGHTLY, "--kustomize", tmp_path)
    objects = built(tmp_path / "overlays" / overlay)
    for found in objects.values():
        found["metadata"].pop("annotations", None)
    assert objects == rendered(*SHIPPED, *OVERLAYS[overlay])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_of_the_users_can_change_every_image(tmp_path, overlay):
    shutil.copytree(ROOT / "k8s", tmp_path / "k8s")
    images = [{"name": "registry.example.com/mmpipe", "newName": "mine", "newTag": "2"}]
    (tmp_path / "kustomization.yaml").write_text(
        json.dumps({"resources": [f"k8s/overlays/{overlay}"], "images": images})
    )
    assert set(re.findall('"image": "(.*?)"', json.dumps(built(tmp_path)))) == {"mine:2"}


def test_the_manuals_overlay_places_the_engines(tmp_path):
    shutil.copytree(ROOT / "k8s", tmp_path / "k8s")
    (tmp_path / "mine").mkdir()
    [overlay] = re.findall("```yaml\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    (tmp_path / "mine/kustomization.yaml").write_text(overlay)
    groups = groups_of(job_spec(built(tmp_path / "mine")))
    assert [name for name, group in groups.items() if "nodeSelector" in group["template"]["spec"]] == ["engine"]


def test_the_controllers_rules_hold(launches):
    """KubeRay's definitions leave these to its controller."""
    for objects in launches:
        kind = "RayCronJob" if "RayCronJob" in objects else "RayJob"
        spec, name = job_spec(objects), objects[kind]["metadata"]["name"]
        assert re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(name) <= {"RayJob": 47, "RayCronJob": 36}[kind]
        assert "TZ" not in objects[kind]["spec"].get("schedule", "")
        assert not {"clusterSelector", "submissionMode"} & spec.keys()  # they rule out retries or the submitter's pod
        assert min(spec["backoffLimit"], spec["activeDeadlineSeconds"], spec["preRunningDeadlineSeconds"]) > 0
        shuts_down = spec.get("shutdownAfterJobFinishes", False)
        assert shuts_down != ("deletionStrategy" in spec)
        assert shuts_down or not {"suspend", "ttlSecondsAfterFinished"} & spec.keys()
        assert not any("labels" in group["rayStartParams"] for group in groups_of(spec).values())
        assert spec["rayClusterSpec"]["authOptions"] == {"mode": "token"} and spec["rayClusterSpec"]["rayVersion"]
        if kind == "RayCronJob":
            seconds = {}
            for rule in spec["deletionStrategy"]["deletionRules"]:
                [outcome] = (value for key, value in rule["condition"].items() if key != "ttlSeconds")
                seconds[outcome, rule["policy"]] = rule["condition"]["ttlSeconds"]
            assert len(seconds) == 4  # DeleteWorkers is refused with autoscaling
            assert all(seconds[end, "DeleteCluster"] <= seconds[end, "DeleteSelf"] for end in ("SUCCEEDED", "Failed"))


def test_kuberays_definitions_take_every_manifest(request, launches):
    if not (folder := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("KUBERAY_CRDS does not name a folder with KubeRay's RayJob and RayCronJob definitions")
    server = request.getfixturevalue("server")
    files = [path for kind in ("rayjobs", "raycronjobs") for path in (ROOT / folder).glob(f"ray.io_{kind}.yaml*")]
    assert len(files) == 2, f"{folder} lacks ray.io_rayjobs.yaml or ray.io_raycronjobs.yaml, plain or gzipped"
    texts = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files]
    define(server, [yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) for text in texts])

    objects = [found for launch in launches for found in launch.values()]
    assert server.must(*DRY_RUN, objects=objects).count("created") == len(objects)

    # Only a CEL rule refuses the last two, one in each definition.
    misspelt, against_a_rule, unmanaged = (copy.deepcopy(launches[number]) for number in (1, 1, 0))
    job_spec(unmanaged)["managedBy"] = "example.com/nobody"
    groups_of(job_spec(misspelt))["cpu"]["template"]["spec"]["volume"] = []
    job_spec(against_a_rule)["deletionStrategy"]["deletionRules"][0]["condition"]["jobDeploymentStatus"] = "Failed"
    assert "unknown field" in server.kubectl(*DRY_RUN, objects=misspelt.values()).stderr
    assert "cannot be used together" in server.kubectl(*DRY_RUN, objects=against_a_rule.values()).stderr
    assert "managedBy field value must be" in server.kubectl(*DRY_RUN, objects=unmanaged.values()).stderr


def pods_of(objects):
    spec = job_spec(objects)
    found = [spec["submitterPodTemplate"], *(group["template"] for group in groups_of(spec).values())]
    if "CronJob" in objects:
        found.append(objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"])
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": "pod"}, "spec": pod["spec"]}
        for pod in found
    ]


def with_accounts(server, launches):
    """A pod is admitted only if its account exists."""
    accounts = [objects["ServiceAccount"] for objects in launches if "ServiceAccount" in objects]
    server.must("apply", "-f", "-", objects=accounts)
    return launches


def test_every_pod_is_valid_and_passes_the_restricted_policy(server, launches):
    pods = [*{json.dumps(pod): pod for objects in with_accounts(server, launches) for pod in pods_of(objects)}.values()]
    assert server.must(*DRY_RUN, objects=pods).count("created") == len(pods)
    as_root = pods[0] | {"spec": pods[0]["spec"] | {"securityContext": {}}}
    assert "violates PodSecurity" in server.kubectl(*DRY_RUN, objects=[as_root]).stderr


def test_admitted_pods_can_pull_and_those_that_call_the_server_get_a_token(server):
    flags = ["--service-account", "n", "--pull-secret", "first", "--pull-secret", "second", *OVERLAYS["cronjob"]]
    [objects] = with_accounts(server, [rendered(*SHIPPED, *flags)])
    has_token = {}
    for pod in pods_of(objects):
        admitted = json.loads(server.must(*DRY_RUN, "-o", "json", objects=[pod]))["spec"]
        assert admitted["imagePullSecrets"] == [{"name": "first"}, {"name": "second"}]
        assert admitted["enableServiceLinks"] is False
        [container] = admitted["containers"]
        has_token[container["name"]] = "/var/run/secrets/kubernetes.io/serviceaccount" in json.dumps(container)
    assert has_token["ray-head"] and has_token["tick"] and not has_token["ray-worker"]


def test_the_autoscaler_trusts_an_older_clusters_certificate(server, tmp_path):
    """Ray's command, with its loop replaced by one call, and urllib3 as it is from Python 3.13 on."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, types, requests, urllib3\n"
        "urllib3.util.ssl_.sys = types.SimpleNamespace(version_info=(3, 14), implementation=sys.implementation)\n"
        "def call(name, namespace, *_, **__):\n"
        f"    reply = requests.get('https://127.0.0.1:{server.port}/readyz', verify='{server.certificate}')\n"
        "    print(name, namespace, reply.text)\n"
        "loop = types.SimpleNamespace(run_kuberay_autoscaler=call)\n"
        "sys.modules['ray.autoscaler._private.kuberay.run_autoscaler'] = loop"
    )
    kuberays = "ray kuberay-autoscaler --cluster-name a --cluster-namespace b"
    environ = {"KUBERAY_GEN_AUTOSCALER_START_CMD": kuberays, "PYTHONPATH": str(tmp_path), "HOME": str(tmp_path)}
    environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    ours = job_spec(rendered(*SHIPPED))["rayClusterSpec"]["autoscalerOptions"]["args"]
    assert "CERTIFICATE_VERIFY_FAILED" in run("bash", "-c", "--", kuberays, env=environ).stderr
    assert output_of("bash", "-c", "--", *ours, env=environ) == "a b ok\n"


def test_a_plain_cronjobs_pod_starts_one_ray_job_and_ends_as_it_does(server, tmp_path, monkeypatch):
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"plural": "rayjobs", "kind": "RayJob"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
    }
    header = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    define(server, [header | {"metadata": {"name": "rayjobs.ray.io"}, "spec": definition}])
    objects = built(ROOT / "k8s/overlays/cronjob")
    server.must("apply", "-f", "-", objects=objects.values())
    pod = objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    template = pod["containers"][0]["command"][-1]

    (tmp_path / "token").write_text(server.must("create", "token", pod["serviceAccountName"]))
    (tmp_path / "namespace").write_text("default")
    (tmp_path / "ca.crt").write_bytes(Path(server.certificate).read_bytes())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.setattr(ssl, "create_default_context", partial(strict_context, ssl.create_default_context))
    jobs = RayJobs(tmp_path, pause=0.05)

    def report(name, deployment, job):
        status = {"status": {"jobDeploymentStatus": deployment, "jobStatus": job}}
        return server.kubectl("patch", "rayjob", name, "--type=merge", "-p", json.dumps(status)).returncode == 0

    for uid, ending, code in (("aaaaaaaa-1", ("Complete", "SUCCEEDED"), 0), ("bbbbbbbb-2", ("Failed", "RUNNING"), 1)):
        name = f"{template}-{uid[:8]}"
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(tick, jobs, template, "job", uid)
            try:
                wait_for(lambda name=name, waiting=waiting: waiting.done() or report(name, "Retrying", "FAILED"))
                with pytest.raises(TimeoutError):
                    waiting.result(0.3)
            finally:
                report(name, *ending)
        assert waiting.result() == code
        assert tick(jobs, template, "job", uid) == code  # a second pod of the same tick
        made = jobs.get(name)
        assert made["spec"] == objects["RayJob"]["spec"] | {"suspend": False}
        assert [owner["uid"] for owner in made["metadata"]["ownerReferences"]] == [uid]
    assert len(server.must("get", "rayjobs", "-o", "name").split()) == 3
    with pytest.raises(urllib.error.HTTPError, match="404"):
        tick(jobs, "absent", "job", "cccccccc-3")

    write_certificates(tmp_path)  # another cluster's
    with pytest.raises(urllib.error.URLError, match="CERTIFICATE_VERIFY_FAILED"):
        RayJobs(tmp_path, pause=0).get(template)


def strict_context(create, **options):
    """As Python makes it from 3.13 on."""
    context = create(**options)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context
