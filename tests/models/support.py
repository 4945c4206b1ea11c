import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from pipeline.config.model import ModelConfig
from pipeline.models import open_family
from pipeline.records import MediaInfo

FAMILIES = ("smolvlm", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "llama4", "kimi_vl", "inkling")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROOT = Path(__file__).parents[2]
IMAGE, AUDIO = {"type": "image"}, {"type": "audio"}


def load(location, **settings):
    return open_family(ModelConfig(str(location), **settings))


def says(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def sized(width, height):
    return MediaInfo("key", "image", width, height)


def noise(width, height):
    """The hardest picture to resample alike: any difference in filter or size shows everywhere."""
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), dtype=np.uint8)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def run_python(code, *arguments, **environment):
    """The JSON that `code` prints in a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
