"""Sessions and results, on a Ray that was running before them."""

import asyncio
import os
import signal
import threading
from html.parser import HTMLParser

import datasets
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import ray
from PIL import Image

import pipeline
from pipeline.models.base import Family
from pipeline.runners.runner import Runner
from tests.ops.engine import BACKEND
from tests.runners.support import cpus_of_a_new_dataset
from tests.support.jobs import picture, pixels, read_output, stand_in_job, wait_for, write_shard
from tests.support.stand_in import requests_seen

pytestmark = pytest.mark.ray

NUMBERS = [1, 2, 1, 3]
MARKUP = '<script>alert(1)</script><img src="x" onerror="alert(2)"> & </td>'


def images():
    return [Image.fromarray(pixels(number)) for number in NUMBERS]


def hugging_face(folder):
    for number in NUMBERS:
        (folder / f"{number}.png").write_bytes(picture(number))
    paths = [str(folder / f"{number}.png") for number in NUMBERS]
    return datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())


def on_disk(folder):
    write_shard(folder / "a.parquet", NUMBERS)
    return folder


KINDS = {
    "uri": on_disk,
    "pil": lambda _: images(),
    "rows": lambda _: ({"photo": image, "number": 1} for image in images()),
    "arrow": lambda _: pa.table({"image": list(map(picture, NUMBERS))}),
    "pandas": lambda _: pd.DataFrame({"image": images()}, pd.Index(list("abcd"), name="letter")),
    "hugging face": hugging_face,
    "ray bytes": lambda _: ray.data.from_arrow(pa.table({"image": list(map(picture, NUMBERS))})),
    "ray arrays": lambda _: ray.data.from_items([{"image": pixels(number)} for number in NUMBERS]),
}


class TestOnCpus:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("session")

    @pytest.fixture(scope="class")
    @classmethod
    def session(cls, folder, cheap_model):
        ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 28)
        try:
            with pipeline.Session({"engine": stand_in_job(folder, "")["engine"]}, model=cheap_model) as session:
                yield session
            assert ray.is_initialized()
        finally:
            ray.shutdown()

    @pytest.mark.parametrize("kind", KINDS)
    def test_data_of_every_kind_is_answered_in_order(self, session, tmp_path, oracle, kind):
        result = session.ask(KINDS[kind](tmp_path), f"Is it {kind}?")
        answers = result.to_arrow()["generated_text"].to_pylist()
        assert all(oracle.matches(answer, number) for answer, number in zip(answers, NUMBERS, strict=True))
        assert (len(result), result.summary.requests_generated) == (4, 3)

    def test_a_new_prompt_loads_and_encodes_nothing(self, session, folder):
        many = [Image.fromarray(pixels(number)) for number in range(100, 160)]

        def counts(prompt):
            summary = session.ask(many, prompt, limit=50).summary
            return summary.rows, summary.media_encoded, summary.requests_generated

        assert counts("First?") == (50, 50, 50)
        with pytest.raises(pipeline.ConfigError, match="lacks"):
            counts("{{ missing }}")
        assert [counts("Second?"), counts("First?")] == [(50, 0, 50), (50, 0, 0)]
        assert len(list((folder / "seen").iterdir())) == 1  # one engine, ever

    def test_between_calls_it_leaves_every_cpu_to_indexing(self, session):
        session.ask(images(), "What?")
        assert 2 in cpus_of_a_new_dataset()

    def test_a_result_converts_and_outlives_the_next_call(self, session):
        tasks = {"indoors": {"prompt": "Indoors?", "choices": ["yes", "no"]}}
        result = session.ask(KINDS["pandas"](None), tasks=tasks)
        session.ask(images()[:1], "Another?")
        frame = result.to_pandas()
        assert list(frame["letter"]) == list("abcd") and set(frame["indoors_info"][0]["probabilities"]) == {"yes", "no"}
        assert [row["indoors"] for row in result.to_ray().take_all()] == list(frame["indoors"])

    def test_markup_shows_as_text_beside_the_pictures(self, session):
        tags, texts = [], []

        class Parser(HTMLParser):
            handle_data = staticmethod(texts.append)

            def handle_starttag(self, tag, attributes):
                tags.append((tag, dict(attributes).get("src", "")[:11]))

        rows = [{"image": picture(1), "title": MARKUP}, {"image": b"broken", "title": ""}]
        Parser().feed(session.ask(rows, tasks={"<b>bold": {"prompt": "{{ title }}"}})._repr_html_())
        assert [source for tag, source in tags if tag == "img"] == ["data:image/"]
        assert not {"script", "b"} & {tag for tag, _ in tags}
        assert "<b>bold" in texts and "<script>alert(1)</script>" in "".join(texts) and "1 failed" in texts[-1]

    def test_it_works_inside_a_running_event_loop(self, session):
        async def cell():
            return session.ask(images(), "In a loop?")

        assert asyncio.run(cell()).summary.requests_generated == 3

    @pytest.mark.parametrize(
        ("data", "words"),
        [(None, "Pass the data"), ([], "no rows"), ({"a": 1}, "not dict"), ([{"a": 1}, {"a": "x"}], "as a table")],
    )
    def test_bad_data_is_refused(self, session, data, words):
        with pytest.raises(pipeline.ConfigError, match=words):
            session.ask(data, "What?")

    def test_its_settings_save_as_a_job_that_gives_the_same_answers(self, session, tmp_path):
        tasks = {"label": {"prompt": "no: {{ number }} # ü", "choices": ["no", "1.0"]}}
        result = session.ask(on_disk(tmp_path / "in"), tasks=tasks)
        session.save(tmp_path / "job.yaml", output=tmp_path / "out")
        assert pipeline.run(tmp_path / "job.yaml").requests_generated == 3
        assert read_output(tmp_path / "out") == result.to_arrow().to_pylist()

    def test_data_in_memory_resumes_into_an_output(self, session, tmp_path, cheap_model, oracle):
        job = {name: stand_in_job(tmp_path, cheap_model)[name] for name in ("model", "engine", "tasks")}
        first, again = (pipeline.ask(images(), job=job, output=tmp_path / "out") for _ in range(2))
        assert (first.summary.requests_generated, again.summary.engine) == (3, None)
        assert again.to_ray().count() == 4 and oracle.matches(read_output(tmp_path / "out")[3]["caption"], 3)


class TestOnAPretendedGpu:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls):
        ray.init(address="local", num_cpus=2, num_gpus=1, include_dashboard=False, object_store_memory=1 << 28)
        yield
        ray.shutdown()

    @pytest.fixture
    def session(self, tmp_path, cheap_model):
        arguments = {"log": str(tmp_path / "seen"), "hang_on": "endless", "refuse_on": "forbidden"}
        job = {"engine": {"backend": BACKEND, "args": arguments}, "encoder": {"mode": "engine"}}
        job["run"] = {"max_error_rate": 0.9}
        with pipeline.Session(job, model=cheap_model) as session:
            session.ask(images(), "What?")
            wait_for(lambda: not ray.available_resources().get("GPU"), 30)
            yield session

    def assert_freed(self, tmp_path):
        wait_for(lambda: ray.available_resources().get("GPU") == 1, 30)
        wait_for(lambda: not any(psutil.pid_exists(int(log.stem)) for log in (tmp_path / "seen").iterdir()), 30)

    def test_closing_frees_it(self, session, tmp_path):
        session.close()
        self.assert_freed(tmp_path)
        with pytest.raises(pipeline.ConfigError, match="closed"):
            session.ask(images(), "What?")

    @pytest.mark.long
    def test_an_error_frees_it(self, session, tmp_path):
        rows = [{"image": picture(1), "text": f"forbidden {number}"} for number in range(100)]
        with pytest.raises(pipeline.MmpipeError, match="max_error_rate"):
            session.ask(rows, "{{ text }}")
        self.assert_freed(tmp_path)

    def test_an_interrupt_frees_it_and_the_next_call_loads_again(self, session, tmp_path):
        def interrupt():
            wait_for(lambda: len(requests_seen(tmp_path / "seen")) > 3)
            os.kill(os.getpid(), signal.SIGINT)

        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                session.ask([{"image": picture(1), "text": text} for text in ("endless", "short")], "{{ text }}")
        finally:
            signal.signal(signal.SIGINT, usual)
        self.assert_freed(tmp_path)
        assert session.ask(images(), "Again?").summary.requests_generated == 3

    def test_indexing_may_cache_on_the_job_while_ray_sends_it_to_the_actors(self, cheap_model, monkeypatch):
        drivers, cached = [], []
        start_early, state_of = Runner.start_early, Family.__getstate__

        def note_the_job(runner, resolved, *others):
            drivers.append(resolved)
            start_early(runner, resolved, *others)

        def cache_in_mid_pickle(family):
            if threading.current_thread() is not threading.main_thread():
                cached.append(vars(drivers[0]).setdefault(f"cached_{len(cached)}", True))
            return state_of(family)

        monkeypatch.setattr(Runner, "start_early", note_the_job)
        monkeypatch.setattr(Family, "__getstate__", cache_in_mid_pickle)
        job = {"engine": {"backend": BACKEND}, "encoder": {"mode": "engine"}}
        assert pipeline.ask(images(), "What?", job=job, model=cheap_model).summary.requests_generated == 3
        assert cached


@pytest.mark.long
def test_before_shutdown_unloads_a_session_and_its_next_call_starts_ray_again(tmp_path, cheap_model):
    with pipeline.Session({"engine": stand_in_job(tmp_path, "")["engine"]}, model=cheap_model) as session:
        session.ask(images(), "What?")
        ray.shutdown()
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("StreamingExecutor")]
        assert session.ask(images(), "Again?").summary.engine_loads == 1
    assert not ray.is_initialized()
