import io

import av
import numpy as np
import pytest
from PIL import Image

from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError
from pipeline.media.parts.video import Video
from pipeline.sources.discovery import pieces
from tests.sources.helpers import Read, jsonl, parquet, pixels, tar, write
from tests.support.parted import number_of, numbered, write_clip


def watch(uri, **video):
    return Read(uri, {"media.video": video})


def frames_of(read):
    return [[np.asarray(Image.open(io.BytesIO(data))) for data in media] for media in read.fetch()]


def numbers_of(read):
    return [list(map(number_of, frames)) for frames in frames_of(read)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Six seconds, at ten frames a second."""
    return write_clip(tmp_path_factory.mktemp("clip") / "a.mp4", map(numbered, range(60)))


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "webm"])
def test_frames_are_evenly_spaced(tmp_path, suffix):
    write_clip(tmp_path / f"a.{suffix}", map(numbered, range(60)))
    read = watch(tmp_path, frames=3)
    assert numbers_of(read) == [[10, 30, 50]]
    assert (read.column("frame_times"), read.column("video_seconds")) == ([[1, 3, 5]], [6])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_every_frame_of_open_groups_is_found_alone(tmp_path, suffix):
    options = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0:keyint=10"}
    path = write_clip(tmp_path / f"a.{suffix}", map(numbered, range(30)), **options)
    video = Video(str(path), MediaConfig())
    found = [video.find(number / 10, True) for number in range(30)]
    assert len({each.key for each in found}) == 30
    assert [number_of(video.draw(each.address, each.size)) for each in found[::-1]] == list(range(30))[::-1]


@pytest.mark.parametrize("coding", ["bframes=3:b-adapt=0:keyint=20", "intra-refresh=1:keyint=10"])
@pytest.mark.parametrize("step", [1, 7, -7])
def test_seeking_and_skipping_give_the_pixels_of_a_plain_decode(tmp_path, coding, step):
    moving = (np.roll(pixels(1, 128, 96), at, 1) for at in range(40))
    path = write_clip(tmp_path / "a.mp4", moving, **{"x264-params": f"{coding}:scenecut=0"})
    with av.open(path) as file:
        plain = [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in file.decode(video=0)]
    video = Video(str(path), MediaConfig())
    for number in range(40)[::step]:
        found = video.find(number / 10, True)
        assert np.array_equal(video.draw(found.address, found.size), plain[number]), number


def test_a_rate_a_range_and_segments(clip, monkeypatch):
    assert numbers_of(watch(clip, fps=2, start=1, end=3)) == [[10, 15, 20, 25]]
    monkeypatch.setattr(pieces, "PIECE_ROWS", 2)
    read = watch(clip, fps=1, segment_seconds=2.5)
    assert len(read.shards) == 2
    assert numbers_of(read) == [[0, 10, 20], [25, 35, 45], [50]]
    assert (read.column("segment"), read.column("segments")) == ([1, 2, 3], [3, 3, 3])
    assert watch(clip, start=7).codes == ["no_media"]
    assert watch(clip, fps=1e9).codes == ["too_large"]
    with pytest.raises(ConfigError, match="both frames and fps"):
        watch(clip, frames=2, fps=2)


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_a_varying_rate_and_a_late_start(tmp_path, suffix):
    times = [5000 + time for time in (0, 100, 200, 300, 2500, 2600, 3900, 4000)]
    write_clip(tmp_path / f"a.{suffix}", map(numbered, range(8)), times=times, bf="0")
    read = watch(tmp_path, fps=1)
    assert numbers_of(read) == [[0, 3, 3, 5, 7]]
    assert read.column("frame_times") == [[0, 0.3, 0.3, 2.6, 4]]


@pytest.mark.parametrize(("rotation", "mirrored"), [(90, False), (180, False), (-90, False), (0, True), (90, True)])
def test_frames_are_upright(tmp_path, rotation, mirrored):
    stored = numbered(3).copy()
    stored[:16] = 255
    write_clip(tmp_path / "a.mp4", [stored], rotation=rotation, mirrored=mirrored)
    shown = np.rot90(stored, rotation // 90)[:, :: -1 if mirrored else 1]
    ((frame,),) = frames_of(watch(tmp_path, frames=1))
    assert np.array_equal(frame > 128, shown > 128)


def test_a_copy_in_another_container_has_the_same_keys(clip, tmp_path):
    with av.open(clip) as source, av.open(tmp_path / "b.mkv", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            copy.mux(packet)
    write_clip(tmp_path / "c.mp4", map(numbered, range(100, 160)))
    (own,), (same, other) = watch(clip).keys, watch(tmp_path).keys
    assert own == same
    assert len({*own, *other}) == 16


def test_clips_in_archives_columns_and_conversations(clip, tmp_path):
    data = write(tmp_path / "a.mp4", clip.read_bytes()).read_bytes()
    parts = [{"type": "video_url", "video_url": {"url": "a.mp4"}}, {"type": "text", "text": "What happens?"}]
    inputs = {
        "a.tar": tar([("x.mp4", data)]),
        "a.parquet": parquet({"video": [data]}),
        "a.csv": "video,n\na.mp4,1\n",
        "a.jsonl": jsonl([{"messages": [{"role": "user", "content": parts}]}]),
        "b.jsonl": jsonl([{"video": "a.mp4", "conversations": [{"from": "human", "value": "<video>\nWhat happens?"}]}]),
    }
    for name, content in inputs.items():
        read = watch(write(tmp_path / name, content), frames=2)
        assert numbers_of(read) == [[15, 45]], name
        if name.endswith("jsonl"):
            assert [part.get("text") for part in read.messages[0][0]["content"]] == [None, None, "What happens?"]
        assert Read(tmp_path / name).codes != [None]


def test_an_old_quicktime_file_may_begin_with_padding(tmp_path):
    data = write_clip(tmp_path / "a.mov", map(numbered, range(40))).read_bytes()
    write(tmp_path / "a.mov", data.replace(b"ftyp", b"free", 1))
    assert numbers_of(watch(tmp_path, frames=2)) == [[10, 30]]


def test_bad_clips_are_named(clip, tmp_path):
    for name, options in (("a.mkv", None), ("b.mp4", None), ("c.mp4", {"movflags": "faststart"})):
        data = write_clip(tmp_path / name, map(numbered, range(200)), options=options).read_bytes()
        write(tmp_path / name, data[: len(data) * 3 // 4])
    write(tmp_path / "d.mp4", "#EXTM3U\n#EXTINF:1,\na.mkv\n")
    write(tmp_path / "e.mp4", clip.read_bytes())
    read = watch(tmp_path)
    assert read.codes == ["undecodable"] * 4 + [None]
    assert "cut short" in read.errors[0] and "cut short" in read.errors[2]
