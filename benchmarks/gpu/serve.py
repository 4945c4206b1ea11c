"""`vllm serve` with several API processes, and a client that does little but send bytes."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.gpu.rates import Tally
from benchmarks.gpu.trial import WARM_UP_PICTURES, Line, Trial
from benchmarks.gpu.workloads import Workload

_READY = "Application startup complete"  # each API process says so once


def run(trial: Trial) -> Iterator[Line]:
    engine = trial.set_up_stock() | {"front_ends": trial.front_ends}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = trial.stock_arguments | {
        "host": "127.0.0.1",
        "port": port,
        "api_server_count": trial.front_ends,
        "chat_template_content_format": "openai",  # as parts, which is how mmpipe hands them to the template
        "enable_prompt_tokens_details": True,
        "disable_log_stats": True,
        "disable_uvicorn_access_log": True,
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", trial.model, *_flags(options)]
    server = subprocess.Popen(command)
    files = trial.pictures(max(trial.rows.values()))
    log = Path(os.readlink("/proc/self/fd/1"))
    while log.read_text(errors="replace").count(_READY) < trial.front_ends:
        if server.poll() is not None:
            raise RuntimeError(f"vllm serve ended with status {server.returncode}.")
        time.sleep(0.2)
    engine["start_seconds"] = round(time.time() - trial.started, 1)

    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    for workload in trial.workloads:
        rows = trial.rows[workload.name]
        for label, count in (("warm", min(rows, WARM_UP_PICTURES)), ("timed", rows)):
            tally, computed = Tally(trial, workload), time.process_time()
            bodies = tally.on_the_clock(_bodies(trial, workload, files[:count], f"{workload.name}-{label}"))
            uvloop.run(_send(url, bodies, trial.in_flight(workload), tally))
        busy = (time.process_time() - computed) / (time.time() - tally.began)
        yield tally.line() | engine | {"client_cores": round(busy, 2)}


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list | tuple):
            yield from (f"--{flag}", *map(str, value))
        elif value is not None:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


def _bodies(trial: Trial, workload: Workload, files: list[bytes], label: str) -> Iterator[list[bytes]]:
    settings = trial.sampling(workload) | {"logprobs": workload.tokens == 1}
    settings["chat_template_kwargs"] = trial.family.config.chat_template_kwargs
    image = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,%b"}, "uuid": f"{label}-%d"}
    turns = ({"role": "user", "content": [image, {"type": "text", "text": text}]} for text in workload.questions)
    forms = [json.dumps({"messages": [turn]} | settings).encode() for turn in turns]
    for number, file in enumerate(map(base64.b64encode, files)):
        yield [form % (file, number) for form in forms]


async def _send(url: str, bodies: Iterator[bytes], in_flight: int, tally: Tally) -> None:
    async def lane(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
                if response.status != 200:
                    raise RuntimeError(f"vllm serve answered {response.status}: {await response.text()}")
                usage = (await response.json())["usage"]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            tally.add(usage["prompt_tokens"], usage["completion_tokens"], cached)

    # A connection for each request, since lasting ones would stay with whichever process accepted them first.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(lane(session) for _ in range(in_flight)))
