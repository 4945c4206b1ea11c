"""What a row's values become in a prompt."""

import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.config.task import TaskConfig
from pipeline.errors import RowError
from pipeline.tasks.prompts import Condition, Prompter, Template, text_of
from tests.support.jobs import picture, stand_in_job
from tests.support.local import run_locally

ROW = {
    "title": "Blue mug",
    "order": {"items": "2 mugs", "note": None},
    "range": "Coast",
    "weight": float("nan"),
    "nothing": None,
    "tags": ["café", None, "red"],
    "parts": [{"name": "lid", "values": 1}, {"name": "cup", "values": 2}],
    "day": date(2024, 5, 1),
    "price": Decimal("1.50"),
    "raw": "é".encode(),
    "blob": b"\xff\xd8",
    "count": 3,
    "sold": True,
}


def render(prompt):
    return text_of(Prompter("a", TaskConfig(prompt=prompt)).conversation(ROW, [], None)[0])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{{ order.items }} {{ row.order.items }}", "2 mugs 2 mugs"),
        ("{% for key, _ in order.items() %}{{ key }} {% endfor %}", "items note "),
        ("{{ parts | map(attribute='values') }} {{ parts[0].items | default('none') }}", "[1, 2] none"),
        ("{{ range }}", "Coast"),
        ("{{ weight }}|{{ weight | default('unknown') }}|{{ weight * 2 }}|{{ weight | round(1) }}", "|unknown||"),
        ("{{ nothing | tojson }} {{ weight | tojson }} {{ day | tojson }}", 'null null "2024-05-01"'),
        ("{{ nothing is none }} {{ order.note | default('no note') }} {{ row['nothing'] ~ '!' }}", "True no note !"),
        ("{{ tags }}", '["café", null, "red"]'),
        ("{{ tags | join('/') }}", "café//red"),
        ("{{ 'Is ' ~ order }}", 'Is {"items": "2 mugs", "note": null}'),
        ("{{ title.split() | string }} {{ '%s' % [title] }}", '["Blue", "mug"] ["Blue mug"]'),
        ("{{ order.keys() }} {{ (title, 1) }} {{ range(2) }}", '["items", "note"] ["Blue mug", 1] [0, 1]'),
        ("{{ raw }}", "é"),
    ],
)
def test_values_print_as_a_reader_would_write_them(prompt, expected):
    assert render(prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{{ day }} {{ day.year }} {{ price }} {{ sold }} {{ count / 2 }}", "2024-05-01 2024 1.50 True 1.5"),
        ("{{ tags[:1] | tojson }} {{ order | tojson }}", '["caf\\u00e9"] {"items": "2 mugs", "note": null}'),
        ("{{ 'heavy' if weight > 5 else 'light' }} {{ order.note | int }} {{ raw.decode() }}", "light 0 é"),
        (
            "{% for n in range(count) %}{{ loop.index }}/{{ loop.length }}{{ loop.cycle('a', 'b') }}{% endfor %}",
            "1/3a2/3b3/3a",
        ),
        ("{% set ns = namespace(n=0) %}{% for p in parts %}{% set ns.n = ns.n + 2 %}{% endfor %}{{ ns.n }}", "4"),
        ("{% set comma = joiner() %}{% for p in parts %}{{ comma() }}{{ p.name }}{% endfor %}", "lid, cup"),
        ("{% macro loud(text) %}{{ text.upper() }}!{% endmacro %}{{ loud(title) }}", "BLUE MUG!"),
        ("{% set a, b = title.split() %}{% filter upper %}{{ b }}{% endfilter %}", "MUG"),
        ("{{ '%s x%03d' % (title, count) }} {{ '{:>4}'.format(count) }} {{ '-' * count }}", "Blue mug x003    3 ---"),
        ("{% for name, own in parts | groupby('name') %}{{ name }}{{ own | length }}{% endfor %}", "cup1lid1"),
        ("{% for p in [[1, [2]]] recursive %}{{ loop(p) if p is iterable else p }}{% endfor %}", "12"),
        ("{{ row.get('title') | replace(' ', '_') | center(10) }}", " Blue_mug "),
    ],
)
def test_ordinary_jinja_gives_the_text_that_stored_keys_were_made_from(prompt, expected):
    assert render(prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("{{ title.upper }}", "no field 'upper'"),
        ("{{ 'a' ~ day.today }}", "no field 'today'"),
        ("{{ order.keys | string }}", "no field 'keys'"),
        ("{{ order.gone | tojson }}", "gone"),
        ("{{ blob }}", "not UTF-8"),
        ("{{ title }} {{ cycler(1) }}", "not a value"),
        ("{{ title.__class__ }}", "__class__"),
    ],
)
def test_what_has_no_text_is_a_row_error(prompt, words):
    with pytest.raises(RowError, match=words) as caught:
        render(prompt)
    assert caught.value.code == "bad_prompt"


def test_class_labels_print_as_their_names_and_stay_numbers(tmp_path, cheap_model):
    label = {"names": ["cat", "dog"], "_type": "ClassLabel"}
    features = {"label": label, "objects": {"feature": {"kind": label}, "_type": "Sequence"}, "tags": [label]}
    columns = {"label": [1, -1], "objects": [{"kind": [0, 1]}, None], "tags": [[0], []]}
    table = pa.table({"image": [picture(1), picture(2)], **columns})
    (tmp_path / "in").mkdir()
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "in/a.parquet")
    prompt = "{{ label }} {{ objects.kind }} {{ tags | join }} {{ label == 1 }} {{ label == 'dog' }} {{ label | int }}"
    job = stand_in_job(tmp_path, cheap_model, tasks={"a": {"prompt": prompt}})
    expected = ['dog ["cat", "dog"] cat True True 1', "   False False 0"]
    assert [row["prompts"]["a"] for row in pipeline.peek(job)] == expected
    _, rows = run_locally(job)
    assert all(text in json.loads(row["a"])["prompt"] for text, row in zip(expected, rows, strict=True))
    assert [row["label"] for row in rows] == [1, -1]


@pytest.mark.parametrize(
    ("condition", "meets", "fails"),
    [
        ("x > 9", " 10.5", "8"),
        ("-1 < x <= 1e3", "1E3", "-2"),
        ("x == 9007199254740993", "9007199254740993", "9007199254740992"),
        ("x in [-1, 7]", "007", "n/a"),
        ("x == true", "TRUE", "false"),
        ("x == '007'", "007", "7"),
    ],
)
def test_a_condition_reads_text_as_the_number_that_it_is_compared_with(condition, meets, fails):
    assert [Condition("when", condition).holds({"x": x}) for x in (meets, fails)] == [True, False]


def test_a_prompt_compares_text_as_it_is():
    assert Template("prompt", "{{ x == 7 }}", None).part({"x": "7"})["text"] == "False"
