"""An engine for injecting faults and reaching scale. Its answer repeats what it was given.

engine.args: `log` (a folder with a file for each engine and a line for each request), `delay` (seconds a request),
`tickets` (a folder), `capacity`, `load_seconds`, `flush_seconds`, `disk_full`, and `kill_on`, `hang_on` and `refuse_on`
(text in the prompt).
"""

import asyncio
import errno
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

from pipeline.engines import Engine
from pipeline.errors import RowError
from pipeline.records import SLOT, Completion
from pipeline.stages import generate

BACKEND = "tests.support.stand_in:StandIn"


def fingerprint(embedding):
    return [round(float(value), 5) for value in embedding[0].ravel()[:6]]


def fail_as_a_full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def take_a_ticket(folder):
    """Each file there lets one request through. With no folder, all pass."""
    with suppress(FileNotFoundError):
        while not (ticket := next(folder.iterdir(), None)):
            await asyncio.sleep(0.1)
        ticket.unlink()


class StandIn(Engine):
    @classmethod
    def capacity(cls, spec):
        return spec.config.args.get("capacity", 16)

    async def start(self):
        self.args = self.spec.config.args
        await asyncio.sleep(self.args.get("load_seconds", 0))
        if self.args.get("disk_full"):
            os.fsync = fail_as_a_full_disk
        if "flush_seconds" in self.args:
            generate.FLUSH_SECONDS = self.args["flush_seconds"]
        self.log = None
        if "log" in self.args:
            Path(self.args["log"]).mkdir(parents=True, exist_ok=True)
            self.log = Path(self.args["log"], f"{os.getpid()}.{uuid.uuid4().hex}").open("a", buffering=1)  # noqa: SIM115

    async def generate(self, prompt, sampling):
        text = self.family.decode([token for token in prompt.token_ids if token != SLOT])
        if "delay" in self.args:
            await asyncio.sleep(self.args["delay"])
        if "tickets" in self.args:
            await take_a_ticket(Path(self.args["tickets"]))
        if self.args.get("kill_on", "\0") in text:
            os._exit(1)
        if self.args.get("hang_on", "\0") in text:
            await asyncio.Event().wait()
        if self.args.get("refuse_on", "\0") in text:
            raise RowError("refused", "The stand-in refuses this.")
        if self.log:
            self.log.write(json.dumps([text, [media.key for media in prompt.media], sampling.seed]) + "\n")
        answer = {"prompt": text, "media": [fingerprint(media.data) for media in prompt.media], "seed": sampling.seed}
        return Completion(json.dumps(answer), (0,), "stop", len(prompt.token_ids))

    async def score(self, prompt, candidates):
        return [-float(token % 7) for token in candidates]

    def close(self):
        pass


def requests_seen(folder):
    return [line for file in Path(folder).glob("*") for line in file.read_text().splitlines()]
