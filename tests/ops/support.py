"""Rendered manifests, and Python environments that share this one's packages but not its mmpipe."""

import contextlib
import io
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import yaml

from pipeline.cli import main

ROOT = Path(__file__).parents[2]
IMAGE = "registry.example.com/mmpipe:1"
# What wrote k8s/.
SHIPPED = [ROOT / "conf/qwen3_5.yaml", "--name", "mmpipe", "--image", IMAGE]
NIGHTLY = ["--schedule", "0 2 * * *", "--time-zone", "UTC"]
# pip installs mmpipe alone, from what is on this machine. It reads the last variable as "no isolation".
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_COMPILE": "0", "PIP_NO_BUILD_ISOLATION": "0"}


def rendered(*arguments):
    """The objects that `mmpipe k8s` prints, by kind."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["k8s", "--image", IMAGE, *map(str, arguments)]) == 0
    return by_kind(printed.getvalue())


def by_kind(text):
    return {found["kind"]: found for found in yaml.safe_load_all(text)}


def job_spec(objects):
    return objects["RayCronJob"]["spec"]["jobTemplate"] if "RayCronJob" in objects else objects["RayJob"]["spec"]


def groups_of(spec):
    cluster = spec["rayClusterSpec"]
    return {"head": cluster["headGroupSpec"]} | {group["groupName"]: group for group in cluster["workerGroupSpecs"]}


def container_of(group):
    [container] = group["template"]["spec"]["containers"]
    return container


def variables_of(group):
    return {variable["name"]: variable["value"] for variable in container_of(group)["env"]}


def program(name):
    folders = [sysconfig.get_path("scripts"), ROOT / ".tools/bin", os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"{name} is not installed"
    return found


def run(*command, timeout=240, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def copy_checkout(target):
    """Building a package writes beside its source."""
    for name in ("pipeline", "jobs", "tests"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, target)
    return target


class BarePython:
    """A new virtual environment, with links to our packages but for mmpipe and those named."""

    def __init__(self, folder, without=()):
        venv.create(folder / "venv", symlinks=True)
        self.bin = folder / "venv/bin"
        self.python = self.bin / "python"
        self.packages = folder / f"venv/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        links = folder / "links"
        links.mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if not package.name.startswith(("mmpipe", "pipeline", "__editable__", *without)):
                (links / package.name).symlink_to(package)
        (self.packages / "links.pth").write_text(f"{links}\n")

    @property
    def environ(self):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return inherited | OFFLINE_PIP | {"PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}"}

    def pip(self, *arguments):
        return output_of(self.python, "-m", "pip", "--disable-pip-version-check", *arguments, env=self.environ)
