"""Each private name of vLLM's that we use is in the installed build, and in the official wheel."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.find_names import LISTED

ROOT = Path(__file__).parents[2]
WHEEL = ROOT / ".tools" / "vllm-official"
NEVER_THERE = ["vllm.v1.gone:", "vllm.v1.request:Gone.name", "vllm.v1.request:Request.sampling"]
DOCUMENTED = {"vllm.config.PoolerConfig", "vllm.config.StructuredOutputsConfig"}  # besides vLLM's top level


@pytest.fixture(scope="module", params=["installed", "official"])
def missing(request, tmp_path_factory):
    official, report = request.param == "official", tmp_path_factory.mktemp("names") / "report.json"
    path = os.pathsep.join(map(str, [WHEEL] * official + [ROOT]))
    command = [sys.executable, "-m", "tests.engines.find_names", report, *NEVER_THERE]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path, "VLLM_CACHE_ROOT": str(report.parent)}, check=True)
    found = json.loads(report.read_text())
    assert Path(found["file"]).is_relative_to(WHEEL) == official, "run `make install`"
    return found["missing"]


@pytest.mark.vllm
@pytest.mark.parametrize("name", LISTED)
def test_vllm_still_has(missing, name):
    assert missing[name] is None


@pytest.mark.vllm
@pytest.mark.parametrize("name", NEVER_THERE)
def test_a_name_that_moved_would_be_noticed(missing, name):
    assert missing[name]


def test_every_private_import_is_listed():
    imported = {
        f"{node.module}.{alias.name}"
        for path in (ROOT / "pipeline").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("vllm.")
        for alias in node.names
    }
    listed = [name.replace(":", ".") + "." for name in LISTED]
    assert imported > DOCUMENTED
    assert not [name for name in imported - DOCUMENTED if not any(one.startswith(f"{name}.") for one in listed)]
