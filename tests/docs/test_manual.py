"""Each page's examples run in order and give what the page says. Its links lead somewhere."""

import importlib.util
import json
import re
import shutil
import signal
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import ray
from PIL import Image

from jobs.demo import FILES
from pipeline.driver import flow
from pipeline.runners import dataflow
from tests.docs.reader import EXAMPLE, ROOT, Reader
from tests.support.local import LocalRunner

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SELF_CHECKING = ["configuration", "contributing", "index"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name, photo in FILES.items():
        Image.fromarray(photo()).save(folder / name)
    return folder


@pytest.fixture
def follow(tmp_path, photos, cheap_model, capsys, monkeypatch):
    """Follows a page in a folder that holds the demo's photos."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flow, "Runner", LocalRunner)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def follow(page, photos_at="photos", model=cheap_model):
        shutil.copytree(photos, photos_at)
        reader = Reader(model, capsys)
        with dataflow.in_process():
            reader.follow(ROOT / page)
        return reader

    return follow


def column(rows, name):
    assert [row["error"] for row in rows] == [None] * len(rows)
    return [row[name] for row in rows]


def test_readme(follow):
    [rows] = follow("README.md").outputs
    assert column(rows, "source") == sorted(FILES) and set(column(rows, "animal")) <= {"Yes", "No"}


def test_tutorial(follow):
    reader = follow("docs/tutorial.md", photos_at="out/demo/photos")
    captioned, labelled, grown, unchanged = reader.outputs
    assert column(labelled, "caption") == column(captioned, "caption")
    assert [row["source"] for row in grown if row["error"]] == ["broken.jpg"] and unchanged == grown
    assert "clock.png" in Path("labels/_report.html").read_text()
    [nightly] = reader.manifests
    assert (nightly["kind"], nightly["spec"]["schedule"]) == ("RayCronJob", "0 2 * * *")


def test_caption(follow):
    reader = follow("docs/how-to/caption.md")
    plain, titled, sampled = reader.outputs
    assert len(column(plain, "generated_text")) == 6
    cut = [info["finish_reason"] == "length" for info in column(titled, "alt_text_info")]
    assert reader.queries == [[*zip(column(titled, "image"), column(titled, "alt_text"), cut, strict=True)]]
    assert [len(set(captions)) for captions in column(sampled, "captions")] == [3] * 6


def test_label(follow):
    reader = follow("docs/how-to/label.md")
    [rows], [doubtful] = reader.outputs, reader.queries
    winning = [max(dict(info["probabilities"]).values()) for info in column(rows, "subject_info")]
    assert [confidence for _, _, confidence in doubtful] == sorted(winning)


def test_extract(follow):
    reader = follow("docs/how-to/extract.md")
    [rows, located], [fields, doubtful] = reader.outputs, reader.queries
    written = [tuple(json.loads(info["text"]).values()) for info in column(rows, "scene_info")]
    assert [found[1:] for found in sorted(fields)] == written
    assert [sure for *_, sure in doubtful] == sorted(row["scene_info"]["confidence"]["people"] for row in rows)[:3]
    assert Path("found/_report.html").read_text().count('<path class="box"') == len(column(located, "main"))


def test_classify_then_extract(follow):
    reader = follow("docs/how-to/classify-then-extract.md")
    [rows], [receipts] = reader.outputs, reader.queries
    asked = [row["source"] for row in rows if row["fields_info"]["finish_reason"] != "skipped"]
    assert len(rows) == 8 and sorted(asked) == sorted(source for source, *_ in receipts)


def test_documents(follow):
    [rows] = follow("docs/how-to/documents.md").outputs
    assert column(rows, "page") == [1, 2, 3] * 2
    assert [answer is None for answer in column(rows, "text")] == [False, False, True] * 2
    assert "<!-- page 2" in Path("text/march.pdf.md").read_text()


def test_video(follow):
    [rows] = follow("docs/how-to/video.md").outputs
    assert column(rows, "frame_times") == [[0.5, 1.5, 2.5, 3.5], [4.5, 5.5, 6.5, 7.5]]
    assert len(list(Path("frames").glob("*.png"))) == 8


@pytest.mark.weights
@pytest.mark.long
def test_the_real_model_reads_the_documents(follow):
    [rows] = follow("docs/how-to/documents.md", model=None).outputs
    assert column(rows, "kind")[1::3] == ["Letter", "Invoice"]
    assert re.search(r"(?s)Office Records.*Total 42\.00", Path("text/march.pdf.md").read_text())
    assert "Thank you for the ink" in Path("text/april.pdf.md").read_text()


@pytest.mark.weights
@pytest.mark.long
def test_the_real_model_gives_the_answers_shown_for_the_clip(follow):
    [rows] = follow("docs/how-to/video.md", model=None).queries
    shown = re.findall(r"(?m)^\| \d \|.*", (ROOT / "docs/how-to/video.md").read_text())
    for answers in (shown, [change for *_, change in rows]):  # their other words may turn on rounding
        assert [re.findall(r"\b(?:red|green|blue)\b", each) for each in answers] == [["red", "blue"], ["green", "red"]]


@pytest.mark.long
def test_cascade(follow):
    [counts] = follow("docs/how-to/cascade.md").queries
    assert sum(count for *_, count in counts) == 300 and sum(count for large, _, count in counts if large) >= 100


@pytest.mark.ray
@pytest.mark.long
def test_notebooks(follow):
    [rows] = follow("docs/how-to/notebooks.md").outputs
    assert len(column(rows, "generated_text")) == 6 and "in one sentence" in Path("job.yaml").read_text()


def test_evaluate(follow):
    [rows] = follow("docs/how-to/evaluate.md").outputs
    assert len(column(rows, "short")) == 5 and "Paired test" in Path("trial/_report.html").read_text()


@pytest.mark.ray
@pytest.mark.long
def test_ray_data(follow):
    with ray.init(address="local", num_cpus=2, include_dashboard=False):  # in the folder that the page's paths start at
        follow("docs/how-to/ray-data.md")
    assert len(column(pq.read_table("answers").to_pylist(), "caption")) == 6


def test_recaption(follow):
    reader = follow("docs/how-to/recaption.md")
    [rows], [skipped] = reader.outputs, reader.queries
    asked = [row["key"] for row in rows if row["recaption"] is not None]
    assert (asked, len(skipped)) == (["astronaut", "cat", "coffee", "rocket"], 8)
    with tarfile.open("clean/mmpipe-000000.tar") as tar:
        assert [name for name in tar.getnames() if "recaption" in name] == [f"{key}.recaption.txt" for key in asked]


def test_choose_a_model(follow):
    small, large = follow("docs/how-to/choose-a-model.md").placements
    assert small.engines.most + small.encoders.most == 8
    assert (large.engines.most, large.engines.gpus, large.encoders.most) == (3, 2, 2)


def test_cluster(follow):
    [manifest] = follow("docs/how-to/cluster.md").manifests
    groups = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert manifest["kind"] == "RayJob"
    assert [group["maxReplicas"] for group in groups if group["groupName"] == "engine"] == [4]


def test_clusters(follow):
    follow("docs/clusters.md")
    for path in (ROOT / "k8s").rglob("*.yaml"):
        assert path.relative_to(ROOT).read_text() == path.read_text()


def test_copies(follow):
    exact, near = follow("docs/copies.md").outputs
    assert column(exact, "copies") == column(near, "copies") == [2, 2, 2, 2, 1, 1]


def test_engines(follow):
    [placement] = follow("docs/engines.md").placements
    assert (placement.backend, placement.engines.gpus) == ("vllm", 2)


def test_inputs(follow):
    kinds = {"wanted": "12,de,A cat", "cheap": "9,en,A cat", "french": "12,fr,A cat", "blank": "12,en,"}
    lines = [f"photos/cat.png,{kind},{cells}\n" for kind, cells in kinds.items()]
    Path("products.csv").write_text("image,kind,price,lang,Alt Text\n" + "".join(lines) * 20)
    [rows] = follow("docs/inputs.md").outputs
    assert set(column(rows, "kind")) == {"wanted"} and len(rows) < 20


def test_report(follow):
    body = {"messages": [{"role": "user", "content": "Hello?"}], "max_tokens": 2}
    Path("requests.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    _, batch = follow("docs/report.md").outputs
    assert "rocket.png" in Path("captions/_report.html").read_text()
    [choice] = json.loads(Path("results.jsonl").read_text())["response"]["body"]["choices"]
    assert [choice["message"]["content"]] == column(batch, "generated_text")


def test_tasks(follow):
    [rows] = follow("docs/tasks.md").outputs
    for vector, layers in zip(column(rows, "vector"), column(rows, "states"), strict=True):
        assert [len(state) for state in layers] == [len(vector)] * 2


@pytest.mark.parametrize("page", SELF_CHECKING)
def test_a_page_whose_examples_show_their_own_results(follow, page):
    follow(f"docs/{page}.md")


def test_every_page_with_examples_is_followed():
    """The architecture page has only a diagram, and the performance page's commands take hours."""
    followed = {name.removeprefix("test_") for name in globals()} | {"architecture", "performance", *SELF_CHECKING}
    assert {page.stem.lower().replace("-", "_") for page in PAGES if EXAMPLE.search(page.read_text())} <= followed


def test_the_benchmarks_that_are_named_exist():
    for module in re.findall(r"python -m ([\w.]+)", "".join(page.read_text() for page in PAGES)):
        assert importlib.util.find_spec(module), module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
