"""Cases, specs, and a process that hosts an engine for a whole test module."""

import asyncio
import multiprocessing
import re
import traceback
from contextlib import suppress
from dataclasses import replace

import cloudpickle
import numpy as np
import psutil
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data

from pipeline.checks.agreement import judge
from pipeline.checks.local_answers import Case, make_prompts
from pipeline.config.engine import EngineConfig
from pipeline.config.model import ModelConfig
from pipeline.engines import EngineSpec, open_engine
from pipeline.io.keys import hash_bytes
from pipeline.models import open_family
from pipeline.records import MediaInfo
from tests.engines.probe import describe_model
from tests.support.checkpoints import write_checkpoint

PROBE = {"worker_extension_cls": "tests.engines.probe.Probe"}
TOWER = re.compile(r"vis(ual|ion)|audio|connector|projector")


def photo(name, size=None):
    image = Image.fromarray(getattr(data, name)()).convert("RGB")
    return np.array(image.resize(size) if size else image)


def clip(hertz):
    """Half a second of a tone in noise."""
    noise = np.random.default_rng(hertz).normal(0, 0.01, 8000)
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000) + noise).astype(np.float32)


def describe(media):
    key = hash_bytes(repr(media.shape).encode(), media.tobytes())
    if media.ndim == 1:
        return MediaInfo(key, "audio", len(media), 1)
    return MediaInfo(key, "image", media.shape[1], media.shape[0])


def case(*parts, max_tokens=8, adapter=None):
    """One user turn, whose parts are strings and decoded media."""
    media = [part for part in parts if not isinstance(part, str)]
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": describe(part).kind} for part in parts
    ]
    return Case([{"role": "user", "content": content}], list(map(describe, media)), media, max_tokens, adapter)


def usual_cases():
    """The first two differ only in their pictures, and the next two in the order of theirs."""
    cat, cup, tall = photo("chelsea", (192, 128)), photo("coffee", (192, 128)), photo("rocket", (70, 170))
    return [
        case(cat, "Describe the photo."),
        case(cup, "Describe the photo."),
        case(cat, cup, "What differs?"),
        case(cup, cat, "What differs?"),
        case("Before.", tall, "Between.", cat, "And after?"),
        case("There is no picture here."),
    ]


def tiny_family(name, folder, precision="float32", settings=None, **options):
    write_checkpoint(name, folder, **options)
    return open_family(ModelConfig(str(folder), dtype=precision, **settings or {}))


def in_float32(family):
    return open_family(replace(family.config, dtype="float32"))


def rename_adapter(folder, old, new):
    weights = folder / "adapter_model.safetensors"
    save_file({name.replace(old, new): value.clone() for name, value in load_file(weights).items()}, weights)
    return folder


def spec_for(backend, args=None, **changes):
    spec = EngineSpec(EngineConfig(backend, args=args or {}), backend, "cpu", True, 1024, 4, 512)
    return replace(spec, **changes)


def assert_agree(ours, stock, tolerance):
    verdicts = [judge(*pair, tolerance) for pair in zip(ours, stock, strict=True)]
    assert all(verdict.agrees for verdict in verdicts), verdicts
    return verdicts


def assert_swaps_show(ours, stock, tolerance, order=True):
    """The control for `usual_cases`: equal prompts with another picture must fail the same comparison.

    So must the same pictures in another order, where rounding is small enough to let that show.
    """
    for first, second in [(0, 1), (1, 0)] + [(2, 3)] * order:
        assert ours[first].prompt_ids == stock[second].prompt_ids
        assert not judge(ours[first], stock[second], tolerance).agrees


async def generate_all(engine, prompts, cases):
    return await asyncio.gather(*(engine.generate(p, c.sampling) for p, c in zip(prompts, cases, strict=True)))


def split_answers(host, family, cases):
    """From the hosted vLLM engine, which must be our plugin model and hold no tower."""
    (model,) = host.run(describe_model)
    assert model["module"].endswith(".vllm")
    assert model["parameters"] and not list(filter(TOWER.search, model["parameters"]))
    return host.run(generate_all, make_prompts(family, spec_for("vllm"), cases), cases)


def engine_processes(pid):
    """vLLM's engine cores and workers under a process."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if re.search("VLLM::|spawn_main", " ".join(child.cmdline())):
                found.append(child)
    return found


class Host:
    """vLLM replaces some of transformers' classes on import, so it is kept out of the tests' process."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def start(self, family, spec):
        self._ask("start", family, spec)

    def run(self, function, *args):
        """Await `function(engine, *args)` there."""
        return self._ask("run", function, *args)

    def stop(self):
        self._ask("stop")

    def close(self):
        self._pipe.close()
        self.process.join(60)
        self.process.kill()

    def _ask(self, *message):
        self._pipe.send_bytes(cloudpickle.dumps(message))
        failed, outcome = self._pipe.recv()
        if failed:
            raise outcome
        return outcome


def _serve(pipe):
    asyncio.run(_answer(pipe))


async def _answer(pipe):
    engine = None
    while True:
        try:
            verb, *args = cloudpickle.loads(await asyncio.to_thread(pipe.recv_bytes))
        except EOFError:
            verb = "exit"
        try:
            if verb == "run":
                pipe.send((False, await args[0](engine, *args[1:])))
                continue
            if engine:
                engine.close()
            if verb == "exit":
                return
            if verb == "start":
                engine = open_engine(*args)
                await engine.start()
            pipe.send((False, None))
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(traceback.format_exc())
            pipe.send((True, error if isinstance(error, Exception) else AssertionError(str(error))))
