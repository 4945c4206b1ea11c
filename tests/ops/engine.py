"""An engine that takes pixels and answers with the role of the node that it runs on."""

import ray

from pipeline.config.nodes import ROLE_LABEL
from pipeline.records import Completion
from tests.support.stand_in import StandIn

BACKEND = "tests.ops.engine:Whereabouts"


class Whereabouts(StandIn):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.role = ray.get_runtime_context().get_node_labels().get(ROLE_LABEL, "none")

    async def generate(self, prompt, sampling):
        await super().generate(prompt, sampling)
        return Completion(self.role, (0,), "stop", len(prompt.token_ids))
