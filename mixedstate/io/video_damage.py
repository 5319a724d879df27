"""Decoding a video stream, and noticing frames that are lost or damaged."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import av
from av.container import InputContainer

from mixedstate.errors import DataError
from mixedstate.io.files import PathLike

if TYPE_CHECKING:
    Packet = av.Packet[Any]
else:
    # It is generic only in the stubs of some of PyAV's versions.
    Packet = av.Packet

# These state no length and may be cut anywhere, so a damaged end is normal in them.
_OPEN_ENDED_FORMATS = ("mpeg", "mpegts", "mpegvideo")
# How many frames may follow a damaged one, if the damage is to count as such an end.
_FRAMES_AFTER_CUT = 2
# A stated length is rounded, so a whole file may end this much before it.
_SLACK_FRAMES = 1.5
_SLACK_SECONDS = 0.05
# The frames a second that are assumed for a stream that gives no rate.
_DEFAULT_RATE = 25
# Between two packets a container has fewer bytes than this of its own.
_MOST_OVERHEAD = 128
# A bare stream has no index, but its coding never gives a disk sector of zeros.
_BARE_FORMATS = ("h264", "hevc")
_BLANK_SECTOR = bytes(512)


class CheckedDecoder:
    """Decodes a stream once, and checks it against what its container declares."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, path: PathLike
    ) -> None:
        self._container = container
        self._stream = stream
        self._path = path
        self._open_ended = container.format.name in _OPEN_ENDED_FORMATS
        if not self._open_ended:
            # A decoder would otherwise pass over damage, or paint over it.
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self._rate = float(stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
        self._n_indexed = len(stream.index_entries)
        # What has been seen so far.
        self._n_packets = 0
        self._n_frames = 0
        self._end_time = 0.0
        self._own_end_time = 0.0
        self._size: str | None = None
        self._first_damaged: int | None = None
        self._end_byte: int | None = None
        self._skipped_bytes = 0
        self._last_tick: int | None = None

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames that come before any damage."""
        for packet in self._container.demux():
            # The container's duration covers all of its streams, and so must this.
            self._note_end_time(packet)
            self._note_position(packet)
            if packet.stream is not self._stream:
                continue
            self._check_continuity(packet)
            for frame in self._decode(packet):
                self._check_size(frame)
                self._check_damage(frame)
                if self._first_damaged is None:
                    yield frame
                self._n_frames += 1

        if self._n_frames == 0:
            raise DataError("holds no frame that can be decoded")
        if self._first_damaged is not None:
            warnings.warn(
                f"{self._path}: the stream is cut within frame {self._first_damaged}; "
                "it is read up to there",
                stacklevel=1,
            )
        self._check_length()

    def _note_end_time(self, packet: Packet) -> None:
        stamps = [stamp for stamp in (packet.pts, packet.dts) if stamp is not None]
        if stamps:
            ticks = max(stamps) + (packet.duration or 0)
            end_time = float(ticks * packet.time_base)
            self._end_time = max(self._end_time, end_time)
            if packet.stream is self._stream:
                self._own_end_time = max(self._own_end_time, end_time)

    def _note_position(self, packet: Packet) -> None:
        if packet.pos is None:
            return
        if self._end_byte is not None:
            self._skipped_bytes = max(self._skipped_bytes, packet.pos - self._end_byte)
        self._end_byte = packet.pos + packet.size

    def _check_continuity(self, packet: Packet) -> None:
        """Refuse a jump in time over bytes that the demuxer could not read.

        A jump alone is a dropped frame, which cameras make.
        """
        skipped = self._skipped_bytes > _MOST_OVERHEAD
        self._skipped_bytes = 0
        if packet.pts is None or self._container.format.name != "matroska,webm":
            return
        if skipped and self._last_tick is not None:
            seconds = (packet.pts - self._last_tick) * packet.time_base
            if seconds * self._rate > _SLACK_FRAMES:
                raise DataError(
                    f"damaged: frames are lost after frame {self._n_packets}"
                )
        self._last_tick = max(packet.pts, self._last_tick or 0)

    def _decode(self, packet: Packet) -> list[av.VideoFrame]:
        # An empty packet only flushes the decoder.
        if packet.size > 0:
            self._n_packets += 1
        message = f"damaged or truncated after frame {self._n_frames}"
        try:
            frames = self._stream.decode(packet)
        except av.InvalidDataError as error:
            raise DataError(message) from error
        if packet.is_corrupt and not self._open_ended:
            raise DataError(message)
        is_bare = self._container.format.name in _BARE_FORMATS
        if is_bare and _BLANK_SECTOR in bytes(packet):
            raise DataError(message)
        return frames

    def _check_size(self, frame: av.VideoFrame) -> None:
        size = f"{frame.width}×{frame.height}"
        if self._size is None:
            self._size = size
        if size != self._size:
            raise DataError(
                f"the frame size changes from {self._size} to {size} "
                f"at frame {self._n_frames}"
            )

    def _check_damage(self, frame: av.VideoFrame) -> None:
        """Refuse damage, except in the last frames of an open-ended stream."""
        if frame.is_corrupt and self._first_damaged is None:
            self._first_damaged = self._n_frames
        if self._first_damaged is None:
            return
        frames_since = self._n_frames - self._first_damaged
        if not self._open_ended or frames_since > _FRAMES_AFTER_CUT:
            raise DataError(f"frame {self._first_damaged} is damaged")

    def _check_length(self) -> None:
        """Refuse a file that ended before its stated number of frames or duration."""
        stream = self._stream
        is_avi = self._container.format.name == "avi"
        # Other codecs may rightly give no picture for a packet.
        n_read = (
            self._n_frames if stream.codec_context.codec.intra_only else self._n_packets
        )
        if is_avi and n_read < self._n_indexed:
            raise DataError(
                f"damaged: only {n_read} of its {self._n_indexed} frames can be read"
            )
        if self._open_ended or self._n_packets >= stream.frames > 0:
            return
        if stream.frames and stream.time_base:
            # The stated count includes frames that an edit list leaves out, and in an
            # AVI it is a count of ticks. So the stream's duration decides.
            ticks = stream.frames if is_avi else stream.duration or 0
            duration = float(ticks * stream.time_base)
            end_time = self._own_end_time
            mean_interval = end_time / (self._n_packets + 1)
            slack = _SLACK_FRAMES * max(1 / self._rate, mean_interval)
        else:
            duration = (self._container.duration or 0) / av.time_base
            end_time = self._end_time
            slack = _SLACK_FRAMES / self._rate + _SLACK_SECONDS
        if end_time < duration - slack:
            raise DataError(
                f"damaged or truncated: it ends at {end_time:.2f} s of {duration:.2f} s"
            )
