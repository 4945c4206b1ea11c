"""An engine that writes `engine.args.script` token by token, from wherever the prompt has got to in it.

It is sure of each token, but gives a half to those of the script's start, `engine.args.doubted`.
"""

import math

from pipeline.engines.requests import CompletionBuilder
from pipeline.records import SLOT
from tests.support.stand_in import StandIn

BACKEND = "tests.tasks.scripted:Scripted"


class Scripted(StandIn):
    async def generate(self, prompt, sampling):
        script = [*self.family.tokenizer.encode(self.args["script"]), self.family.stop_token_ids[0]]
        said = max(
            count
            for count in range(len(script))
            if list(prompt.token_ids[len(prompt.token_ids) - count :]) == script[:count]
        )
        answer = CompletionBuilder(self.family, sampling)
        doubted = len(self.family.tokenizer.encode(self.args.get("doubted", "")))
        for at, token in enumerate(script[said:][: sampling.max_tokens], said):
            others = dict.fromkeys(sampling.watched or (), -math.inf)
            answer.add(token, others | {token: math.log(0.5 if at < doubted else 1)})
        return answer.finish(prompt.token_ids)

    async def score(self, prompt, candidates):
        """Favours the first candidate only after the script's thought."""
        thought = "cats" in self.family.decode([token for token in prompt.token_ids if token != SLOT])
        return [0.0 if (at == 0) == thought else -5.0 for at in range(len(candidates))]
