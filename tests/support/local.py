"""Whole jobs in the test's own process, for tests that are not about Ray."""

import time
from concurrent.futures import Future

import pyarrow.parquet as pq

from pipeline import flow
from pipeline.engines.vllm.settings import why_no_hidden_states
from pipeline.jobfile import load_job
from pipeline.runtime import dataflow
from pipeline.runtime.host import Host
from pipeline.runtime.placement import Cluster, place
from pipeline.runtime.specs import engine_spec
from pipeline.stages.encode import Encoder
from pipeline.stages.generate import Generator
from pipeline.stages.ledger import Ledger
from pipeline.stages.load import Fetcher, Preparer
from pipeline.stages.parcels import Order
from pipeline.state.answers import AnswerStore


class LocalHost(Host):
    def join(self, recipe, state, stack):
        pass

    def place(self, recipe, say):
        lacks = why_no_hidden_states(recipe.tapped_layers, recipe.generates)
        return place(recipe.job, Cluster(2, 0, 0, False, None), recipe.family.has_tower, lacks)

    def cpus(self):
        return 2

    def start_early(self, recipe, state, placement):
        pass

    def submit(self, recipe, state, run, placement, work, report, more):
        ledger, answered = Ledger(), Future()
        ledger.begin_run(run, recipe)
        spec = engine_spec(recipe, placement, [part for _, part in work])
        encoder = Encoder(recipe, "cpu", pools=recipe.job.only_embeds)
        generator = Generator(recipe.family, spec, AnswerStore(state.answers).add, ledger.call)
        try:
            for parcel in Fetcher(state)(Order(0, recipe, run, 1000, [(shard, part.uri) for shard, part in work])):
                report(generator(encoder(Preparer(recipe, True)(parcel))))
        finally:
            generator.close()
            encoder.close()
        answered.set_result(time.monotonic())
        return answered


def run_locally(job, settings=None):
    """The summary, and the output's rows in input order."""
    loaded = load_job(job, settings or {})
    with dataflow.in_process():
        summary = flow.run(loaded, LocalHost())
    rows = pq.read_table(loaded.output.uri).to_pylist()
    return summary, sorted(rows, key=lambda row: (row["source"], row["source_row"]))
