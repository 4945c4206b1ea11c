"""The page as Chromium shows it, opened from a file as a user opens it."""

import io
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from pipeline.report import write_report
from pipeline.state.lease import Lease
from tests.report.cases import TASKS, reply, write_input
from tests.support.jobs import write_shard
from tests.tasks.test_coordinates import BOX, MARK, POINT, marked, saying

pytestmark = pytest.mark.browser

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    # Given the driver's path, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture
def show(browser):
    def show(job, *evaluated):
        write_report(job.uri, *evaluated)
        browser.get((job.folder / "_report.html").as_uri())

    yield show
    # The page's content security policy logs here any load that it blocks.
    assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [element.text for element in find(browser, selector) if element.is_displayed()]


def test_a_finished_job(tmp_path, begin, browser, show):
    write_input(tmp_path)
    show(begin(tasks=TASKS).index().answer(reply).finish(busy_seconds={"engine": 90.0}))
    assert texts(browser, "#state, .tile b, .notice") == ["finished", "11", "9", "2", "0"]
    assert texts(browser, "#media span, #media em") == ["10 in all, 6 distinct", "40.0% saved"]
    assert texts(browser, "#time .value") == ["2.0 s", "2 min 30 s", "8.0 s"]
    assert texts(browser, ".cause h3") == ["refused 1 row", "undecodable 1 row"]
    assert texts(browser, "figcaption b") == ["4 copies", "2 copies"]
    odd, even = (bar.rect["width"] for bar in find(browser, ".task .bars i"))
    assert even / odd == pytest.approx(4 / 6, abs=0.02)
    heights = [bar.rect["height"] for bar in find(browser, ".histogram i")]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 0.5, 0.25, 0.25, 0.25], abs=0.02)
    assert [image.get_property("naturalWidth") for image in find(browser, "img")] == [32] * 12

    [box] = find(browser, "#search")
    box.send_keys("NUMBER2")
    assert sorted(texts(browser, "article .row-id")) == ["a.parquet#1", "b.parquet#3"]
    box.send_keys(" b.parq")
    assert texts(browser, "#matches, article .row-id") == ["1 of 10 match", "b.parquet#3"]
    box.send_keys(Keys.BACKSPACE * 14)
    assert len(texts(browser, "article .row-id")) == 10


def test_a_running_job_whose_input_is_gone(tmp_path, begin, browser, show):
    write_input(tmp_path)
    job = begin(tasks=TASKS).index(2).answer(lambda task, row: row["input.number"] == 1 and reply(task, row))
    shutil.rmtree(tmp_path / "in")
    with Lease(job.state, 60, lambda: "infer: 2/10 requests"):
        show(job)
    assert texts(browser, "#state, .tile b") == ["running", "8", "3", "0", "5"]
    assert "infer: 2/10 requests" in texts(browser, "header dd")
    partial, pictures = texts(browser, ".notice")
    assert "2 of 3 shards" in partial and "does not exist" in pictures
    assert texts(browser, "article .answer") == ["Picture number1", "odd"] * 3


def test_an_evaluation(tmp_path, begin, browser, show):
    write_shard(tmp_path / "in/a.parquet", [1, 5, 7], truth=["Odd", "odd", "even"])
    show(begin(tasks=TASKS).index().answer(reply).finish(), "truth", ["kind"])
    assert "Accuracy 66.7%" in texts(browser, "#evaluation tr")
    assert texts(browser, "#evaluation div div + div table:first-child tr") == ["even odd", "even 0 1", "odd 0 2"]
    assert texts(browser, ".examples td") == ["", "a.parquet#2", "even", "odd"]
    assert [image.get_property("naturalWidth") for image in find(browser, ".examples img")] == [32]


def test_markup_shows_as_text(tmp_path, begin, browser, show):
    markup = "\"'></script></style><u>x</u><img src=x onerror=alert(1)> &amp; {{ 6*7 }}"
    name, task, prompt = '<u title="x">a&lt;', "<u>task", "<u>Describe</u> it."
    write_shard(tmp_path / f"in/{name}.parquet", [1, 1, 2], **{"<u>caption": [markup] * 3})
    job = begin(tasks={task: {"prompt": prompt}, "kind": {"prompt": "Which?", "choices": ["<u>a", "b"]}})

    def answer(task, row):
        if row["input.number"] == 2:
            return {"error": {"code": "refused", "message": markup, "transient": False}}
        return {"text": "<u>a", "probabilities": [1, 0]} if task == "kind" else {"text": markup}

    show(job.index().answer(answer).finish())
    assert (len(find(browser, "u")), len(find(browser, "script")), len(find(browser, "img"))) == (0, 1, 3)
    assert texts(browser, "article:first-child dd .text") == [markup, "<u>a", markup, "1"]
    assert texts(browser, "article:first-child dt") == [task, "kind", "<u>caption", "number"]
    assert texts(browser, ".cause li span") == [f"{name}.parquet#2", markup]
    assert texts(browser, ".prompt, .task th") == [prompt, "Which?", "<u>a", "b"]
    assert find(browser, "figcaption span")[0].get_attribute("title") == f"{name}.parquet#0"
    find(browser, "#search")[0].send_keys("</script> (1)")
    assert texts(browser, "#matches") == ["2 of 2 match"]


def test_long_text_fits_a_phone(tmp_path, begin, browser, show):
    write_shard(tmp_path / f"in/{'n' * 200}.parquet", [1, 1])
    show(begin().index().answer(lambda *_: {"text": "w" * 3000}).finish())
    metrics = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_boxes_and_points_lie_on_what_they_mark(tmp_path, begin, browser, show):
    pq.write_table(pa.table({"image": [marked(6)]}), tmp_path / "in/a.parquet")
    answers = {"<u>box": [125, 150, 375, 350], "point": [0.75, 0.5]}
    tasks = {
        "<u>box": saying(0, BOX, boxes=".", units="0-1000", order="yx", frame="stored"),
        "point": saying(1, POINT, points=".", units="0-1"),
    }
    job = begin(tasks=tasks, media={"measure": True}).index()
    show(job.answer(lambda task, _: {"text": json.dumps(answers[task])}).finish())
    [picture] = find(browser, "article svg")
    shown = np.asarray(Image.open(io.BytesIO(picture.screenshot_as_png)).convert("RGB").resize((200, 80))).astype(int)

    def extent(colour):
        rows, columns = np.nonzero(np.abs(shown - colour).max(-1)[2:-2, 2:-2] < 90)
        return [columns.min() + 2, rows.min() + 2, columns.max() + 3, rows.max() + 3]

    assert extent((255, 255, 255)) == pytest.approx(MARK, abs=3)
    assert extent((255, 31, 143)) == pytest.approx(MARK, abs=3)
    assert extent((0, 229, 255)) == pytest.approx([146, 36, 154, 44], abs=2)
    assert find(browser, "svg title")[0].get_property("textContent") == "<u>box: [10.0, 130.0, 30.0, 170.0]"
