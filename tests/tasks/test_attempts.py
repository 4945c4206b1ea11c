import pytest

from pipeline.tasks.attempts import has_looped


@pytest.mark.parametrize(
    "text", ["a cat on a mat, " * 12, "The photo shows " + "very " * 40, "猫が座っている。" * 20 + "以上"]
)
def test_a_phrase_over_and_over_is_a_loop(text):
    assert has_looped(text)


@pytest.mark.parametrize(
    "text",
    [
        "No, no, no.",
        "Title\n" + "-" * 200,
        "\n".join(f"| Item {number} | 0.00 | 0.00 |" for number in range(30)),
        "A woman in an orange suit stands before a flag, holding a helmet, with a model of a shuttle behind her.",
    ],
)
def test_short_repeats_rules_tables_and_prose_are_not(text):
    assert not has_looped(text)
