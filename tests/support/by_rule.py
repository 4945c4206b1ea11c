"""An engine that does as its prompt says, for jobs whose course depends on answers.

`Say X.` gives X, `pick X` chooses X, `need N` is cut off below N tokens, `loop` loops without a repetition penalty,
`mend` breaks its schema without a temperature, and `refuse` fails. A model whose config.json says `small` is unsure,
and wrong, where the prompt says `hard`. engine.args.log names a file that gets a line for each request.
"""

import json
import re
from pathlib import Path

from pipeline.engines import Engine
from pipeline.errors import RowError
from pipeline.records import SLOT, Completion

BACKEND = "tests.support.by_rule:ByRule"


class ByRule(Engine):
    @classmethod
    def capacity(cls, spec):
        return 16

    async def start(self):
        self.small = self.family.checkpoint.config.get("small", False)

    def read(self, prompt):
        with Path(self.spec.config.args["log"]).open("a") as log:
            log.write(json.dumps(self.small) + "\n")
        return self.family.decode([token for token in prompt.token_ids if token != SLOT])

    async def generate(self, prompt, sampling):
        text, reason = self.read(prompt), "stop"
        if "refuse" in text:
            raise RowError("refused", "The engine refuses this.")
        if need := re.search(r"need (\d+)", text):
            text, reason = ("whole", "stop") if sampling.max_tokens >= int(need[1]) else ("cut", "length")
        elif "loop" in text:
            text = "whole" if sampling.repetition_penalty > 1 else "and again " * 20
        elif "mend" in text:
            text = '{"a": 1}' if sampling.temperature else '{"a": "one"}'
        else:
            text = re.search(r"Say (.*)\.", text)[1]
        return Completion(text, (0,), reason, len(prompt.token_ids))

    async def score(self, prompt, candidates):
        if len(candidates) == 1:
            return [0.0]
        text = self.read(prompt)
        picked = [f"pick {self.family.decode([token]).strip()}" in text for token in candidates]
        if self.small and "hard" in text:
            return [-1.0 if right else -0.5 for right in picked]
        return [-0.1 if right else -5.0 for right in picked]

    def close(self):
        pass


def models_asked(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]
