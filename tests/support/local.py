"""Whole jobs in the test's own process, for tests that are not about Ray."""

import pyarrow.parquet as pq

from pipeline import flow
from pipeline.engines import engine_class
from pipeline.engines.vllm.settings import why_no_hidden_states
from pipeline.jobfile import load_job
from pipeline.runtime import dataflow
from pipeline.runtime.host import Host
from pipeline.runtime.inference import engine_spec
from pipeline.runtime.placement import Cluster, place
from pipeline.stages.encode import Encoder
from pipeline.stages.generate import Generator
from pipeline.stages.ledger import Ledger
from pipeline.stages.load import Fetcher, Preparer
from pipeline.state.answers import AnswerStore


class LocalHost(Host):
    def join(self, recipe, state, stack):
        pass

    def place(self, recipe, say):
        lacks = why_no_hidden_states(recipe.tapped_layers, recipe.generates)
        return place(recipe.job, Cluster(2, 0, 0, False, None), recipe.family.has_tower, lacks)

    def infer(self, recipe, state, run, placement, work, report):
        spec = engine_spec(recipe, placement, [part for _, part in work])
        capacity = engine_class(spec.backend).capacity(spec)
        encoder = Encoder(recipe, "cpu", pools=recipe.job.only_embeds)
        generator = Generator(recipe, spec, AnswerStore(state.answers).add, run, capacity, Ledger().call)
        try:
            for shard, part in work:
                for parcel in Fetcher(recipe, state, 1000)((shard, part.uri)):
                    report(generator(encoder(Preparer(recipe, True)(parcel))))
        finally:
            generator.close()
            encoder.close()


def run_locally(job, settings=None):
    """The summary, and the output's rows in input order."""
    loaded = load_job(job, settings or {})
    with dataflow.in_process():
        summary = flow.run(loaded, LocalHost())
    rows = pq.read_table(loaded.output.uri).to_pylist()
    return summary, sorted(rows, key=lambda row: (row["source"], row["source_row"]))
