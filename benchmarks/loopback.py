"""The environment that keeps Ray, vLLM and the clouds' clients on this machine, for tests and benchmarks."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would ask Google's gRPC endpoint about each bucket
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "GLOO_SOCKET_IFNAME": "lo",
}
_RAY_CONFIG = "ray_bootstrap_config.yaml"


def keep_to_loopback() -> None:
    """Call it before Ray, vLLM or a cloud's client is imported."""
    os.environ.update(_SETTINGS)
    home = Path.home()
    if (home / _RAY_CONFIG).exists():
        return
    # Without this file Ray's head asks the clouds' metadata addresses where it runs, even with usage stats off.
    scratch = Path(tempfile.mkdtemp(prefix="mmpipe-home-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (scratch / _RAY_CONFIG).write_text("{}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(home / ".cache"))
    os.environ.setdefault("XDG_CONFIG_HOME", str(home / ".config"))
    os.environ.setdefault("TRITON_HOME", str(home))
    os.environ["HOME"] = str(scratch)
