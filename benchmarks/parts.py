"""Pages, clips and large photos, indexed and prepared on one core, beside bare loops that decode each once.

python -m benchmarks.parts [pages] [clips] [growth] [photos]

Times are CPU seconds, with those of the decoding process. Each side of a ratio runs three times in turn, and its best
counts. `growth` times each length once.
"""

import argparse
import functools
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
import pypdfium2
import torch
from PIL import Image
from skimage import data

from pipeline.config.jobfile import load_job
from pipeline.media import parts
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import MediaInfo
from pipeline.sources import discover
from pipeline.stages.group import Grouper
from pipeline.stages.index import Indexer
from pipeline.stages.load import MediaReader, Preparer
from pipeline.stages.parcels import Order
from pipeline.state.folder import StateFolder
from tests.support.checkpoints import write_checkpoint
from tests.support.parted import pdf, text, write_clip

LETTER = (612, 792)
WORDS = "the of invoice total and payment shall within thirty days agreement party to in notice written by".split()  # noqa: SIM905
REPEATS = 3


def cpu_seconds(work: Callable[[], object]) -> float:
    def now() -> float:
        return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())

    started = now()
    work()
    return now() - started


def best(*sides: Callable[[], object]) -> list[float]:
    return np.min([[cpu_seconds(side) for side in sides] for _ in range(REPEATS)], axis=0).tolist()


def resolve(folder: Path, model: Path, settings: dict[str, Any]) -> ResolvedJob:
    job = {"input": {"uri": str(folder)}, "model": {"name": str(model)}, "tasks": {"a": {"prompt": "What is it?"}}}
    return ResolvedJob.resolve(load_job(job, settings))


def index_and_prepare(resolved: ResolvedJob, expected: int) -> None:
    """All that a run does on CPUs for its media, up to the pixels that the encoder takes. A pair of frames is two."""
    parts._hash_file.cache_clear()
    with tempfile.TemporaryDirectory() as scratch:
        state = StateFolder(scratch)
        shards = discover(resolved.job.input, media=resolved.job.media)
        indexed = [Indexer(resolved, state)(shard)[1] for shard in shards]
        parts._hash_file.cache_clear()  # other workers load than index
        grouper, prepared = Grouper(resolved, state, "run", 1, scratch), 0
        for number, (shard, index) in enumerate(zip(shards, indexed, strict=True)):
            for work in grouper.gather(
                grouper.make_items(grouper.drop_answered(grouper.read((number, index.asked_id))))
            ):
                for parcel in MediaReader(state)(Order(0, resolved, "run", 64, [(shard, work.uri)])):
                    items = Preparer(resolved, True)(parcel).items
                    prepared += sum(each.data.shape[-1] // 3 for item in items for each in item.prepared)
    assert prepared == expected, (prepared, expected)


def prose(seed: int) -> str:
    lines = np.random.default_rng(seed).choice(WORDS, (55, 17))
    return "\n".join(text(" ".join(line), 10, 60, 730 - 12 * at) for at, line in enumerate(lines))


def scan(seed: int) -> bytes:
    """A page of prose at 200 dpi, on paper with some grain."""
    page = pypdfium2.PdfDocument(pdf([prose(seed)], LETTER))[0].render(200 / 72).to_numpy()
    grain = np.random.default_rng(seed).integers(0, 8, (*page.shape[:2], 1), np.uint8)
    Image.fromarray(np.maximum(page, 8) - grain).save(file := io.BytesIO(), "JPEG", quality=75)
    return file.getvalue()


def pages(root: Path, model: Path) -> None:
    for name, make, count in (("text", prose, 50), ("scans", scan, 6)):
        (folder := root / name).mkdir()
        for file in range(4):
            (folder / f"{file}.pdf").write_bytes(pdf([make(file * count + at) for at in range(count)], LETTER))
        for megapixels in (1, 4):
            settings = {"input.pages": "each", "model.max_pixels": megapixels << 20}
            jobs = [resolve(folder, model, settings | {"dedupe.by": by}) for by in ("pixels", "bytes")]
            width, _ = jobs[0].family.input_size(MediaInfo("", "image", 1700, 2200))

            def bare(reads: bool = False, folder: Path = folder, scale: float = width / LETTER[0]) -> None:
                for path in folder.iterdir():
                    with pypdfium2.PdfDocument(path) as document:
                        for page in document:
                            page.render(scale, rev_byteorder=True).to_numpy()
                            if reads:
                                page.get_textpage().get_text_bounded()
                            page.close()

            total = 4 * count
            sides = [functools.partial(index_and_prepare, job, total) for job in jobs]
            theirs, reading, *ours = best(bare, functools.partial(bare, True), *sides)
            print(
                f"{name}, {megapixels} MP: bare {total / theirs:.0f} pages/s; "
                f"by pixels {theirs / ours[0]:.2f} times, by bytes {theirs / ours[1]:.2f} times; "
                f"by pixels {reading / ours[0]:.2f} times a loop that also takes the text"
            )


def panning(seed: int, count: int, size: tuple[int, int]) -> Iterator[np.ndarray]:
    width, height = size
    photo = np.asarray(Image.fromarray(data.coffee()).resize((2 * width, 2 * height)))
    for at in range(count):
        left, top = (3 * at + 97 * seed) % width, (at + 53 * seed + at // 100) % height
        yield np.ascontiguousarray(photo[top : top + height, left : left + width])


def clips(root: Path, model: Path) -> None:
    for keyframes in (30, 250):
        folder = root / f"clips-{keyframes}"
        for seed in range(2):
            write_clip(folder / f"{seed}.mp4", panning(seed, 300, (1280, 720)), 30, g=str(keyframes))
        resolved = resolve(folder, model, {"media.video": {"frames": 8}})
        size = resolved.family.input_size(MediaInfo("", "image", 1280, 720))

        def bare(seeks: bool, folder: Path = folder, size: tuple[int, int] = size) -> None:
            for path in folder.iterdir():
                with av.open(path) as file:
                    stream = file.streams.video[0]
                    stream.thread_count = 1
                    frames = file.decode(stream)
                    for at in range(8):
                        wanted = int((at + 0.5) * 300 / 8) / 30
                        if seeks:
                            file.seek(int(wanted / stream.time_base), stream=stream)
                            frames = file.decode(stream)
                        frame = next(frame for frame in frames if frame.time >= wanted - 1e-6)
                        frame.reformat(*size, "rgb24", interpolation="BICUBIC", threads=1).to_ndarray()

        *theirs, ours = best(lambda: bare(True), lambda: bare(False), lambda job=resolved: index_and_prepare(job, 16))
        print(
            f"720p clips of 10 s, a keyframe every {keyframes}: the faster of seeking and reading on takes "
            f"{2 / min(theirs):.1f} clips/s; {min(theirs) / ours:.2f} times"
        )


def costs(inputs: list[tuple[Path, int]], model: Path, settings: dict[str, Any]) -> list[tuple[float, float]]:
    """For each folder in turn, CPU seconds and the peak MiB so far of this fresh process and its decoder."""
    torch.set_num_threads(1)
    runs = [functools.partial(index_and_prepare, resolve(folder, model, settings), count) for folder, count in inputs]
    runs[0]()  # for its imports
    return [(cpu_seconds(run), peak_mebibytes()) for run in runs]


def peak_mebibytes() -> float:
    processes = psutil.Process(), *psutil.Process().children()
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


def growth(root: Path, model: Path) -> None:
    def document(folder: Path, times: int) -> int:
        folder.mkdir()
        (folder / "a.pdf").write_bytes(pdf(list(map(prose, range(200 * times))), LETTER))
        return 200 * times

    def video(folder: Path, times: int) -> int:
        write_clip(folder / "a.mp4", panning(0, 1200 * times, (320, 180)), 10, g="50")
        return 24 * 16 * times

    segments = {"media.video": {"frames": 16, "segment_seconds": 5}}  # enough for the shorter one to fill a parcel
    for name, write, settings in (("200 pages", document, {"input.pages": "each"}), ("2 minutes", video, segments)):
        inputs = [(folder := root / f"{name} {times}", write(folder, times)) for times in (1, 10)]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            (short, low), (long, high) = fresh.submit(costs, inputs, model, settings).result()
        print(f"ten times {name}: {long / short:.1f} times the {short:.2f} s, and {high:.0f} MiB after {low:.0f}")


def photos(root: Path, model: Path) -> None:
    (folder := root / "photos").mkdir()
    for seed, photo in enumerate((data.astronaut, data.chelsea, data.coffee, data.rocket)):
        large = np.asarray(Image.fromarray(photo()).resize((4000, 3000), Image.Resampling.BICUBIC))
        grain = np.random.default_rng(seed).integers(0, 10, (3000, 4000, 1), np.uint8)
        Image.fromarray(np.maximum(large, 10) - grain).save(folder / f"{seed}.jpg", quality=90)
    for by in ("pixels", "bytes"):
        jobs = [resolve(folder, model, {"dedupe.by": by, "media.reduce_jpegs": each}) for each in (False, True)]
        whole, reduced = best(*(lambda job=job: index_and_prepare(job, 4) for job in jobs))
        print(f"12 MP JPEGs by {by}: {whole / 4:.3f} s each, and {whole / reduced:.2f} times as fast when reduced")


def main() -> None:
    known = {each.__name__: each for each in (pages, clips, growth, photos)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="*", default=list(known))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_checkpoint("qwen3_5", Path(scratch, "model"))
        for name in parser.parse_args().which:
            known[name](Path(scratch), model)


if __name__ == "__main__":
    main()
