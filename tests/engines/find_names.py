"""Run with a build of vLLM first on the path. It writes why each of our listed names cannot be found there."""

import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

from pipeline.engines.vllm.internals import NAMES

LISTED = [f"{module}:{name}" for module, names in NAMES.items() for name in names.split() or [""]]


def why_missing(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        owner, dot, attribute = name.partition(":")[2].rpartition(".")
        owner = f"{name.partition(':')[0]}:{owner}"
        if dot and not why_missing(owner) and _instances_have(pkgutil.resolve_name(owner), attribute):
            return None
        return repr(error)
    return None


def _instances_have(kind, attribute):
    """Most of these classes cannot be built without a model, so an assignment to the attribute must do."""
    classes = [one for one in getattr(kind, "__mro__", ()) if one.__module__.startswith("vllm.")]
    assigned = re.compile(rf"\bself\.{attribute}(: .*)? = ")
    return any(attribute in inspect.get_annotations(one) or assigned.search(inspect.getsource(one)) for one in classes)


if __name__ == "__main__":
    import vllm
    from vllm.platforms import current_platform

    type(current_platform).device_type = "cpu"  # there is no GPU to detect
    missing = {name: why_missing(name) for name in [*LISTED, *sys.argv[2:]]}
    Path(sys.argv[1]).write_text(json.dumps({"file": vllm.__file__, "missing": missing}))
