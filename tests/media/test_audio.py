import io
import sys

import numpy as np
import pytest
import soundfile

from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError, RowError
from pipeline.media import audio, decode, identify
from tests.sources.helpers import Read, b64, jsonl, parquet, png, write

DEFAULTS = MediaConfig()


def clip(kind="WAV", rate=16_000, channels=1, hertz=440, seconds=1):
    tone = (16_000 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate)).astype(np.int16)
    tone = tone if kind in ("WAV", "FLAC") else tone / 32_768  # libsndfile garbles integer stereo as MP3
    file = io.BytesIO()
    soundfile.write(file, np.repeat(tone[:, None], channels, 1), rate, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize(("rate", "channels"), [(8_000, 1), (16_000, 2), (44_100, 2), (48_000, 1)])
def test_any_clip_becomes_the_same_tone_at_16_khz(kind, rate, channels, monkeypatch):
    monkeypatch.setattr(audio, "_BLOCK_VALUES", 3000)
    data = clip(kind, rate, channels)
    samples = decode(data, "audio", DEFAULTS)
    expected = 16_000 / 32_768 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    assert samples.dtype == np.float32
    assert samples.shape == expected.shape
    assert np.abs(samples - expected)[500:-500].max() < 0.05
    for by in ("pixels", "bytes"):
        info = identify(data, DEFAULTS, by)
        assert (info.kind, info.width, info.height) == ("audio", 16_000, 1)


def test_channels_are_averaged():
    file = io.BytesIO()
    soundfile.write(file, np.tile([0.5, 0.25, 0, 0, 0, 0], (100, 1)), 16_000, format="WAV")
    assert decode(file.getvalue(), "audio", DEFAULTS).tolist() == [0.125] * 100


def test_equal_sounds_share_a_key():
    same = {identify(data, DEFAULTS).key for data in (clip(), clip("FLAC"), clip(channels=2))}
    assert len(same) == 1
    assert identify(clip(hertz=441), DEFAULTS).key not in same


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize("share", [0.002, 0.5, 0.9])
def test_part_of_a_clip_is_an_error(kind, share):
    data = clip(kind, seconds=5)
    with pytest.raises(RowError) as caught:
        decode(data[: int(len(data) * share)], "audio", DEFAULTS)
    assert caught.value.code == "undecodable"


def test_a_streamed_wav_has_no_stated_length():
    data = clip()
    assert len(decode(data[:40] + b"\xff" * 4 + data[44:], "audio", DEFAULTS)) == 16_000


def test_a_long_clip_is_refused():
    with pytest.raises(RowError, match=r"media\.max_seconds"):
        identify(clip(seconds=2), MediaConfig(max_seconds=1.5))


def test_a_missing_decoder_names_the_extra(monkeypatch):
    data = clip()
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(ConfigError, match="pip install soundfile"):
        identify(data, DEFAULTS)


def test_clips_lie_in_rows_beside_images(tmp_path):
    table = {"image": [png(0)], "audio": [{"bytes": clip("FLAC"), "path": None}], "prompt": ["What?"]}
    part = {"type": "input_audio", "input_audio": {"data": b64(clip("MP3")), "format": "mp3"}}
    write(tmp_path / "a.parquet", parquet(table))
    write(tmp_path / "b.jsonl", jsonl([{"messages": [{"role": "user", "content": [part]}]}]))
    read = Read(tmp_path)
    assert [[part["type"] for part in turns[0]["content"]] for turns in read.messages] == [
        ["image", "audio", "text"],
        ["audio"],
    ]
    assert read.fetch() == [[png(0), clip("FLAC")], [clip("MP3")]]
    assert b64(clip("MP3"))[:40] not in str(read.columns)
