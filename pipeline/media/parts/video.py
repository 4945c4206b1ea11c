"""The frames of a video, through PyAV.

A frame is known by the packets that it is decoded from, so indexing decodes only a clip's first frame.
"""

import functools
import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from pipeline.config.media import MediaConfig
from pipeline.errors import RowError
from pipeline.io.keys import hash_values
from pipeline.media.image.pixels import check_pixels
from pipeline.media.parts.base import Address, Found, Size

_MISSING_SECONDS = 0.5  # by which the packets may end before the length that the header states
_RUN_UPS = (0, 1, 4, 16)  # a stream that is refreshed a strip at a time shows nothing for a while after a keyframe


@dataclass(frozen=True)
class _Timeline:
    """Times are in the stream's own units. A group is a keyframe and the packets that follow it."""

    times: np.ndarray  # of the frames that are shown, rising
    packets: np.ndarray  # the number of each one's packet
    end: int
    group_times: np.ndarray
    group_packets: np.ndarray
    group_digests: list[str]


@dataclass(frozen=True)
class _Timed:
    time: int
    frame: av.VideoFrame


class Video:
    def __init__(self, path: str, config: MediaConfig) -> None:
        self._path, self._config = path, config
        self._open()

    def _open(self) -> None:
        path, config = self._path, self._config
        with open(path, "rb") as file:
            self.format = "matroska" if file.read(1) == b"\x1a" else "mp4"
        # Left to guess the format, FFmpeg would also follow playlists to other files.
        self._file = av.open(f"file:{path}", format=self.format, metadata_errors="ignore")
        moving = [each for each in self._file.streams.video if not each.disposition & each.disposition.attached_pic]
        if not moving:
            raise RowError("undecodable", "the file holds no video")
        self._stream = moving[0]
        self._codec = self._stream.codec_context
        if self._codec is None:
            raise RowError("undecodable", "the video's codec is not supported")
        check_pixels(self._codec.width, self._codec.height, config)
        self._codec.thread_count = 1
        self._codec.options = {"max_pixels": str(min(config.max_pixels, 2**31 - 1))}
        self._unit = self._stream.time_base or 1
        self._scaler = VideoReformatter()
        self._frames: Iterator[_Timed] | None = None
        self._last: _Timed | None = None
        self._wanted = 0

    @property
    def length(self) -> float:
        return float((self._timeline.end - int(self._timeline.times[0])) * self._unit)

    def find(self, where: float, keyed: bool) -> Found:
        line, first = self._timeline, int(self._timeline.times[0])
        at = np.searchsorted(line.times, first + round(where / self._unit), "right") - 1
        time, packet = int(line.times[at]), int(line.packets[at])
        # A frame may be stored after the next keyframe, and is then made from both groups.
        start = max(0, int(np.searchsorted(line.group_times, time, "right")) - 1)
        groups = line.group_digests[start : np.searchsorted(line.group_packets, packet, "right")]
        size, decoding = self._look
        key = hash_values("frame", size, decoding, groups, packet - int(line.group_packets[start]))
        return Found((int(line.group_times[start]), time), size, key, seconds=float((time - first) * self._unit))

    def draw(self, address: Address, size: Size) -> np.ndarray:
        frame = self._decode(*address)
        across, down = _axes(frame)
        is_turned = abs(across[1]) > abs(across[0])
        width, height = size[::-1] if is_turned else size
        pixels = self._scaler.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1).to_ndarray()
        pixels = pixels[:: -1 if sum(down) < 0 else 1, :: -1 if sum(across) < 0 else 1]
        return np.ascontiguousarray(pixels.swapaxes(0, 1) if is_turned else pixels)

    def close(self) -> None:
        self._file.close()

    def _decode(self, keyframe: int, time: int) -> av.VideoFrame:
        """Goes on from the last frame if no keyframe lies between them, and seeks otherwise."""
        last, self._last, self._wanted = self._last, None, time
        if last is None or self._frames is None or not keyframe <= last.time <= time:
            for seconds in _RUN_UPS:
                self._frames = self._frames_from(keyframe - int(seconds / self._unit))
                if (last := next(self._frames, None)) and last.time <= time:
                    break
        while self._frames and last and last.time < time and not (last.frame.is_corrupt and last.time >= keyframe):
            last = next(self._frames, None)
        if last is None or last.time != time or last.frame.is_corrupt:
            raise RowError("undecodable", "the video is damaged there")
        self._last = last
        return last.frame

    def _frames_from(self, keyframe: int) -> Iterator[_Timed]:
        """Only in H.264 is it safe to skip every frame that is marked as no other's reference."""
        self._file.seek(keyframe, stream=self._stream)
        for packet in self._file.demux(self._stream):
            if self._codec.name == "h264":
                is_passed = packet.pts is not None and packet.pts < self._wanted
                self._codec.skip_frame = "NONREF" if is_passed else "DEFAULT"
            yield from (_Timed(frame.pts, frame) for frame in packet.decode() if frame.pts is not None)

    @functools.cached_property
    def _look(self) -> tuple[Size, str]:
        """The size at which frames are shown, and a hash of all that decides their pixels besides the packets."""
        frame = self._decode(int(self._timeline.group_times[0]), int(self._timeline.times[0]))
        size = max(1, round(frame.width * (self._stream.sample_aspect_ratio or 1))), frame.height
        check_pixels(*size, self._config)
        across, down = _axes(frame)
        setup = self._codec.name, (self._codec.extradata or b"").hex(), int(frame.colorspace), int(frame.color_range)
        return size[::-1] if abs(across[1]) > abs(across[0]) else size, hash_values(setup, across, down)

    @functools.cached_property
    def _timeline(self) -> _Timeline:
        """From one pass over the packets, since headers may lack a length and say nothing of a varying rate."""
        times, packets, group_times, group_packets = (array("q") for _ in range(4))
        digests, hasher = [], hashlib.sha256()
        ends: dict[int, int] = {}
        count, own = 0, self._stream.index
        if self._frames is not None:  # a seek may not reach the first packets
            self.close()
            self._open()
        for packet in self._file.demux():
            if (time := packet.pts) is None or packet.is_corrupt:
                continue
            ends[packet.stream_index] = max(time + (packet.duration or 0), ends.get(packet.stream_index, 0))
            if packet.stream_index != own or not (count or packet.is_keyframe):
                continue
            if packet.is_keyframe:
                digests.append(hasher.hexdigest()[:32])
                hasher = hashlib.sha256()
                group_times.append(time)
                group_packets.append(count)
            hasher.update(packet)
            if not packet.is_discard and time >= group_times[0]:
                times.append(time)
                packets.append(count)
            count += 1
        if not times:
            raise RowError("undecodable", "the video holds no frames")
        order = np.argsort(times)
        shown = np.asarray(times)[order]
        step = int(shown[-1] - shown[-2]) if len(shown) > 1 else 1
        ends[own] = ends[own] if ends[own] > shown[-1] else int(shown[-1]) + step
        reached = max(end * (self._file.streams[index].time_base or 0) for index, end in ends.items())
        if reached + step * self._unit + _MISSING_SECONDS < (self._file.duration or 0) / av.time_base:
            raise RowError("undecodable", f"the video is cut short after {float(reached):.1f} s")
        digests = [*digests[1:], hasher.hexdigest()[:32]]
        groups = np.asarray(group_times), np.asarray(group_packets)
        return _Timeline(shown, np.asarray(packets)[order], ends[own], *groups, digests)


def _axes(frame: av.VideoFrame) -> tuple[list[int], list[int]]:
    """Where the stored picture's right and down point when it is shown, each as right and down."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    values = [1, 0, 0, 0, 1] if matrix is None else np.frombuffer(bytes(matrix), np.int32).tolist()
    return values[0:2], values[3:5]
