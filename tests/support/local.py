"""Whole jobs in the test's own process, for tests that are not about Ray."""

import itertools
import time
from concurrent.futures import Future

import pyarrow.parquet as pq

from pipeline.config.jobfile import load_job
from pipeline.driver import flow
from pipeline.engines.vllm.settings import why_no_hidden_states
from pipeline.planning.placement import Cluster, place
from pipeline.runners import dataflow, pacing
from pipeline.runners.runner import Runner
from pipeline.runners.specs import engine_spec
from pipeline.stages.encode import Encoder
from pipeline.stages.generate import Generator
from pipeline.stages.ledger import Ledger
from pipeline.stages.load import MediaReader, Preparer
from pipeline.state.answers import AnswerStore


class LocalRunner(Runner):
    def join(self, resolved, state, stack):
        pass

    def place(self, resolved, say):
        lacks = why_no_hidden_states(resolved.tapped_layers, resolved.generates)
        family, cluster = resolved.family, Cluster(2, 0, 0, False, None)
        return place(resolved.job, cluster, family.has_tower, lacks, stock_by_default=family.stock_by_default)

    def cpus(self):
        return 2

    def start_early(self, resolved, state, placement):
        pass

    def submit(self, resolved, state, run, placement, work, report, more):
        ledger, answered = Ledger(), Future()
        ledger.begin_run(run, resolved)
        spec = engine_spec(resolved, placement, [part for _, part in work])
        encoder = placement.encoders and Encoder(resolved, "cpu", pools=resolved.job.only_embeds)
        generator = Generator(resolved.family, spec, AnswerStore(state.answers).add, ledger.call)
        try:
            for order in pacing.orders(resolved, run, placement, spec, work, itertools.count()):
                for parcel in MediaReader(state)(order):
                    parcel = Preparer(resolved, bool(encoder))(parcel)
                    report(generator(encoder(parcel) if encoder else parcel))
        finally:
            generator.close()
            if encoder:
                encoder.close()
        answered.set_result(time.monotonic())
        return answered


def run_locally(job, settings=None):
    """The summary, and the output's rows in input order."""
    loaded = load_job(job, settings or {})
    with dataflow.in_process():
        summary = flow.run(loaded, LocalRunner())
    rows = pq.read_table(loaded.output.uri).to_pylist()
    return summary, sorted(rows, key=lambda row: (row["source"], row["source_row"]))


def plan_locally(job, settings=None):
    with dataflow.in_process():
        return flow.plan(load_job(job, settings or {}), LocalRunner())
