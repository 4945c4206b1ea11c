"""Jobs and rows past a stated limit, each in a process with little memory and processor time."""

import json
import subprocess
import sys

import pytest

from tests.models.support import ROOT
from tests.sources.helpers import jsonl, write
from tests.support.checkpoints import write_checkpoint

pytestmark = pytest.mark.slow

# The cap is on memory that can be written to. Arrow's own allocator would reserve more than that at once.
CAPPED = """
import os, resource, sys
os.environ.update(ARROW_DEFAULT_MEMORY_POOL="system", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
resource.setrlimit(resource.RLIMIT_DATA, (768 << 20, 768 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from pipeline.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def peek(tmp_path):
    def run(task, rows=({"prompt": "Why?", "n": 10**10},), text="", **sections):
        data = write(tmp_path / "in.jsonl", jsonl(rows))
        sections |= {"input": {"uri": str(data)}, "tasks": {"a": task}}
        job = "".join(f"{name}: {json.dumps(section)}\n" for name, section in sections.items())
        command = [sys.executable, "-c", CAPPED, "peek", str(write(tmp_path / "job.yaml", job + text)), "--json"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
        assert "Traceback" not in done.stderr
        return done.returncode, [json.loads(line)["error"] for line in done.stdout.splitlines()], done.stderr

    return run


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {"type": "integer"}


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"prompt": '{{ "x" * 10**10 }}'}, "builds more than 50,000,000 characters"),
        ({"prompt": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"}, "250,000 times"),
        ({"prompt": "{{ 9 ** (9 ** 9) }}"}, "16,384 bits"),
        ({"prompt": "{% set a = 'xx' %}" + "{% set a = a ~ a %}" * 40}, "builds more"),
        ({"prompt": "{% set a = [1] %}" + "{% set a = [a, a] %}" * 40 + "{{ a }}"}, "builds more"),
        ({"prompt": "{% for a in range(99999) %}" + "x" * 100_000 + "{% endfor %}"}, "builds more"),
        ({"prompt": "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(40) }}"}, "250,000 times"),
        ({"prompt": "{{ " + "(" * 500 + "1" + ")" * 500 + " }}"}, "nested too deeply"),
        ({"prompt": "{% for a in [1] %}" * 30 + "{% endfor %}" * 30}, "nested too deeply"),
        ({"choices": [f"kind {number}" for number in range(10_000)]}, "the limit is 5,000"),
        ({"schema": nested(100)}, "the limit is 48 levels"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_task_past_a_limit_is_refused(peek, task, words):
    status, _, message = peek(task)
    assert status == 2 and words in message


def test_a_row_that_makes_its_template_too_large_is_an_error(peek):
    bodies = [
        "'x' * n",
        "'x'.ljust(n)",
        "'x' | center(n)",
        "'%*d' % (n, 1)",
        "('{:' ~ n ~ '}').format(1)",
        "[1] | batch(n, 0)",
        "'a\nb' | indent(n)",
        "[[1]] | tojson(indent=n)",
        "('x' * 10**6) | replace('x', 'y' * 10**6)",
        "range(99999) | join('x' * 10**6)",
    ]
    prompt = "".join(f"{{% if case == {at} %}}{{{{ {body} }}}}{{% endif %}}" for at, body in enumerate(bodies))
    status, errors, _ = peek({"prompt": prompt}, [{"case": at, "n": 10**10} for at in range(len(bodies))])
    assert status == 0 and ["builds more" in error["message"] for error in errors] == [True] * len(bodies)


def test_aliases_cannot_swell_a_job_file(peek):
    text = f"engine:\n  args:\n    a: &a {'x' * 200_000}\n    b: [{', '.join(['*a'] * 50_000)}]\n"
    status, _, message = peek({}, text=text)
    assert status == 2 and "16,000,000 characters" in message


def test_a_task_at_the_limits_is_taken(peek, cheap_model):
    for task in ({"choices": [f"kind {number}" for number in range(5_000)]}, {"schema": nested(48)}):
        assert peek(task, model={"name": str(cheap_model)})[:2] == (0, [None])


@pytest.mark.parametrize("task", [{}, {"prompt": "{{ prompt }}"}], ids=["the row's own", "through a template"])
def test_a_huge_prompt_is_an_error_row_before_it_is_tokenised(tmp_path, peek, task):
    model = write_checkpoint("generic", tmp_path / "model", text={"max_position_embeddings": 262_144})
    rows = [{"prompt": text} for text in ("a cat " * 3_400_000, "猫" * 3_900_000, "a cat " * 20_000)]
    status, (huge, long, fits), _ = peek(task, rows, model={"name": str(model)})
    assert (status, huge["code"], long["code"], fits) == (0, "prompt_too_long", "prompt_too_long", None)
    assert "the limit is 4,000,000" in huge["message"] and "far more than the context" in long["message"]
