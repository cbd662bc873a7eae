"""Sampling the MP4 and WebM files that large platforms serve as "GIFs", like any other animation."""

import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from hcedge.errors import InputError
from hcedge.inputs.animations import spread_frames
from hcedge.inputs.decoding import format_of, missing_extra
from hcedge.inputs.limits import Limits

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer

# FFmpeg has hundreds of decoders and can follow links to other files. An upload reaches only what browsers play.
_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4")
_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = re.compile(rb"\x18\x53\x80\x67(?=([^\0].{7}))", re.S)
_MATROSKA_HEADER_BYTES = 128
_TRUNCATED = "cannot decode the video: the file is truncated or damaged, and part of the picture is missing"


def container_of(data: bytes) -> str | None:
    """Return FFmpeg's name for the container if `data` begins as a video."""
    if data.startswith(_MATROSKA_SIGNATURE):
        return "matroska"
    return "mp4" if data[4:8] == b"ftyp" and not format_of(data) else None


def sampled_frames(data: bytes, container: str, limits: Limits) -> Iterator[tuple[int, Image.Image]]:
    """Yield the frames to score with their numbers. The limits are checked on the packets, before they are decoded."""
    try:
        import av
    except ModuleNotFoundError as error:
        raise missing_extra("a video", "video") from error
    if container == "matroska" and _is_cut_short(data):
        raise InputError(_TRUNCATED)
    # Opening a file may decode its first frames, and a later frame may be larger than the header says.
    bounds = {"max_pixels": str(min(int(limits.megapixels * 1e6), 2**31 - 1)), "threads": "1"}
    try:
        options = bounds | {"codec_whitelist": ",".join(_DECODERS)}
        with av.open(io.BytesIO(data), "r", format=container, options=options) as file:
            stream = _video_stream(file, limits)
            stream.codec_context.options, stream.codec_context.thread_count = {**bounds}, 1
            yield from _decode(stream, _read_packets(file, stream, limits), limits)
    except av.FFmpegError as error:
        causes = "it is truncated, damaged or past the limit megapixels"
        raise InputError(f"cannot decode the video ({error.strerror}): {causes}") from error


def _is_cut_short(data: bytes) -> bool:
    """Compare a WebM file's length with the one in its header, because FFmpeg takes an early end for the real one."""
    if not (segment := _MATROSKA_SEGMENT.search(data, endpos=_MATROSKA_HEADER_BYTES)):
        return False
    width = 9 - segment[1][0].bit_length()  # The number of leading zeros tells how many bytes the length takes.
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(segment[1][:width], "big") & unknown
    return length != unknown and segment.end() + width + length > len(data)


def _video_stream(file: "InputContainer", limits: Limits) -> "VideoStream":
    stream = next(iter(file.streams.video), None)
    if stream is None or stream.codec_context is None or stream.codec_context.name not in _DECODERS:
        raise InputError("the file is truncated, or has no video in H.264, HEVC, VP8, VP9, AV1 or MPEG-4")
    limits.check(decoded_frames=stream.frames)
    return stream


def _read_packets(file: "InputContainer", stream: "VideoStream", limits: Limits) -> "list[Packet[VideoStream]]":
    packets, megapixels = [], stream.codec_context.width * stream.codec_context.height / 1e6
    for packet in file.demux(stream):
        if packet.size:
            packets.append(packet)
            limits.check(decoded_frames=len(packets), megapixels=megapixels)
    limits.check(decoded_megapixels=len(packets) * megapixels)
    if not packets or any(packet.is_corrupt for packet in packets) or _lacks_packets(stream, packets):
        raise InputError(_TRUNCATED)
    return packets


def _lacks_packets(stream: "VideoStream", packets: "list[Packet[VideoStream]]") -> bool:
    """An MP4 states its number of frames. It may also be trimmed to fewer, so its running time has to agree."""
    end = max((packet.pts or 0) + (packet.duration or 0) for packet in packets)
    return len(packets) < stream.frames and end < (stream.start_time or 0) + (stream.duration or 0)


def _decode(
    stream: "VideoStream", packets: "list[Packet[VideoStream]]", limits: Limits
) -> Iterator[tuple[int, Image.Image]]:
    shown = sorted({packet.pts or 0: packet.duration or 1 for packet in packets if not packet.is_discard}.items())
    if not shown:
        raise InputError("the video shows no frame")
    starts = [start for start, _ in shown]
    durations = np.diff(starts, append=starts[-1] + max(shown[-1][1], 1)).astype(float)
    wanted, megapixels = spread_frames(durations, limits.frames), 0.0
    frames = (frame for packet in (*packets, None) for frame in stream.codec_context.decode(packet))
    for count, frame in enumerate(frames, start=1):
        megapixels += frame.width * frame.height / 1e6
        limits.check_size(frame.width, frame.height)
        limits.check(decoded_frames=count, decoded_megapixels=megapixels)
        if frame.is_corrupt:
            break
        if (frame.pts or 0) >= starts[wanted[0]]:
            yield wanted.pop(0), frame.to_image().rotate(frame.rotation, expand=True)
            if not wanted:
                return
    raise InputError(_TRUNCATED)
