"""Inkling's audio features: a log-mel spectrogram, with each band rounded to one of a few levels."""

from dataclasses import dataclass
from functools import cache

import numpy as np

SAMPLE_RATE = 16_000
HOP = 800
_WINDOW = 2 * HOP


@dataclass(frozen=True)
class MelLevels:
    bands: int
    levels: int
    low: float  # log10 magnitude of the first level
    high: float

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """[samples] float32 to [frames, bands] uint8. Each frame sees its own hop and the one before."""
        padded = np.pad(samples.astype(np.float32, copy=False), (_WINDOW - HOP, -len(samples) % HOP))
        frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::HOP]
        # With its default norm NumPy works in float64, which takes four times as long. The window undoes this one.
        window = (np.hanning(_WINDOW + 1)[:-1] * _WINDOW).astype(np.float32)
        magnitudes = np.maximum(np.abs(np.fft.rfft(frames * window, norm="forward")), 1e-5)
        loudness = np.log10(np.maximum(magnitudes @ _filters(self.bands), 1e-10))
        centres = np.linspace(self.low, self.high, self.levels)
        return np.searchsorted((centres[:-1] + centres[1:]) / 2, loudness).astype(np.uint8)


@cache
def _filters(bands: int) -> np.ndarray:
    """[frequencies, bands]: triangles of unit area on Slaney's scale, which is linear to 1 kHz (15 mel)."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / growth, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, corner, (0, 2 / (corner[2] - corner[0]), 0))
        for corner in np.lib.stride_tricks.sliding_window_view(corners, 3)
    ]
    return np.stack(triangles, axis=1).astype(np.float32)
