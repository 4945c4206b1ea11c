"""Audio clips, as [samples] float32, mono at 16 kHz."""

import io
import re

import numpy as np

from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError, RowError
from pipeline.io.keys import hash_bytes, hash_values
from pipeline.media.measures import Measured
from pipeline.records import MediaInfo

SUFFIXES = "wav flac mp3 ogg oga opus aif aiff"
SIGNATURE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|FORM....AIF|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]", re.DOTALL
)
IS_PICTURE, RATE = False, 16_000
_BLOCK_VALUES = 1 << 20
_UNKNOWN_LENGTH = 2**62


def decode(data: bytes, config: MediaConfig) -> np.ndarray:
    try:
        import soundfile
        import soxr
    except ImportError:
        raise ConfigError("The input holds audio, which needs: pip install soundfile soxr.") from None

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or soundfile seeks after each block, which garbles an MP3's next frames

    too_long = RowError("too_large", f"the clip is longer than media.max_seconds ({config.max_seconds:g})")
    parts = []
    frames = 0
    try:
        with Stream(io.BytesIO(data)) as clip:
            most = config.max_seconds * clip.samplerate
            if most < clip.frames < _UNKNOWN_LENGTH:
                raise too_long
            resampler = soxr.ResampleStream(clip.samplerate, RATE, 1)
            resampled = clip.samplerate != RATE
            # At most about a minute a block, however low the rate.
            size = min(_BLOCK_VALUES // clip.channels, 60 * clip.samplerate)
            while len(block := clip.read(size, dtype="float32", always_2d=True)):
                frames += len(block)
                if frames > most:
                    raise too_long
                mono = block.mean(axis=1, dtype=np.float64).astype(np.float32)
                parts.append(resampler.resample_chunk(mono) if resampled else mono)
            parts.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))
            short = frames < clip.frames < _UNKNOWN_LENGTH and _states_length(clip.format, data)
    except (RuntimeError, ValueError) as error:
        reason = getattr(error, "error_string", str(error))
        raise RowError("undecodable", f"the clip cannot be decoded ({reason.rstrip('.')})") from None
    if short or _is_cut(data):
        raise RowError("undecodable", "the clip is truncated")
    samples = np.concatenate(parts)
    if not len(samples):
        raise RowError("undecodable", "the clip holds no sound")
    if not np.isfinite(samples).all():
        raise RowError("undecodable", "the clip holds samples that are not numbers")
    return samples


def identify(data: bytes, config: MediaConfig, by: str, digest: str, perceptual: bool) -> MediaInfo:
    samples = decode(data, config)  # a header's length can be an estimate, and the prompt's layout needs the true one
    key = hash_bytes(b"audio\n", samples.data) if by == "pixels" else hash_values("audio", digest)
    if config.measure:
        import soundfile

        name = soundfile.info(io.BytesIO(data)).format.lower()
        return Measured(key, "audio", len(samples), 1, digest, format=name, bytes=len(data))
    return MediaInfo(key, "audio", len(samples), 1, digest)


def describe(info: MediaInfo) -> str:
    return f"{info.width:,} samples"


def for_vllm(decoded: np.ndarray) -> tuple[np.ndarray, int]:
    return decoded.copy(), RATE


def _states_length(container: str, data: bytes) -> bool:
    """An MP3's length is a guess unless its first frame gives it."""
    return container != "MP3" or b"Xing" in data[:4096] or b"Info" in data[:4096]


def _is_cut(data: bytes) -> bool:
    """libsndfile reads what is left of a WAV or Ogg file without complaint."""
    if data.startswith(b"OggS"):
        start = 0
        while data.startswith(b"OggS", start) and start + 27 <= len(data):
            ends_stream, segments = data[start + 5] & 4, data[start + 26]
            start += 27 + segments + sum(data[start + 27 : start + 27 + segments])
        return start > len(data) or not ends_stream
    start = 12
    while data.startswith(b"RIFF") and start + 8 <= len(data):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        if data.startswith(b"data", start):
            return len(data) < start + 8 + size and size < 0x7FFF0000  # streaming writers leave a huge size
        start += 8 + size + size % 2
    return False
