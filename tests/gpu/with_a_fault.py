"""The `mmpipe` command, but `compare` shows its split side the negative of the last picture."""

import sys
from dataclasses import replace

from pipeline.checks import compare
from pipeline.cli import main


def answer_apart(family, spec, cases, *rest, sound=compare.answer_apart):
    if spec.embedded:
        cases = [*cases[:-1], replace(cases[-1], media=[255 - picture for picture in cases[-1].media])]
    return sound(family, spec, cases, *rest)


if __name__ == "__main__":
    compare.answer_apart = answer_apart
    sys.exit(main())
