"""Conversations that hold clips, as their frames are scanned."""

from dataclasses import replace

import numpy as np

from pipeline.media.parts import Part
from tests.engines.support import case, photo


def frames(count, size=(160, 96)):
    """A cat that slides to the right."""
    return [np.roll(photo("chelsea", size), 20 * number, axis=1) for number in range(count)]


def video_case(*parts):
    """As `case`, and a part may be a clip: a dict from seconds to frames."""
    flat, digests = [], []
    for part in parts:
        if isinstance(part, dict):
            flat += part.values()
            digests += [f"file#{Part(at, (at,), seconds)}" for at, seconds in enumerate(part)]
        else:
            flat.append(part)
            digests += [""] * (not isinstance(part, str))
    plain = case(*flat)
    return replace(plain, infos=[replace(info, digest=own) for info, own in zip(plain.infos, digests, strict=True)])


def video_cases():
    """As in `usual_cases`, the first two differ only in each pair's second frame, and the next two in their order."""
    (a, b, c, d), cup = frames(4), photo("coffee", (160, 96))
    tall = dict(zip([9.5, 10.25, 71.04], frames(3, (70, 130)), strict=True))
    return [
        video_case({0.0: a, 0.5: b, 1.0: c, 1.5: d}, "What moves?"),
        video_case({0.0: a, 0.5: cup, 1.0: c, 1.5: 255 - cup}, "What moves?"),
        video_case({0.0: a, 0.5: 255 - cup}, "Which way?"),
        video_case({0.0: 255 - cup, 0.5: a}, "Which way?"),
        video_case("Before.", a, "Between.", tall, {2.0: a, 3.0: b, 4.0: c, 5.0: d}, b, "And after?"),
        video_case({3.25: a}, "One frame."),
    ]
