"""Playing the MP4 and WebM files that large platforms serve as "GIFs", as a browser does."""

import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image

from hcedge.arrays import Flags
from hcedge.errors import InputError
from hcedge.inputs.budget import PRICES, STEP_COST, Budget
from hcedge.inputs.decoding import format_of, from_extra
from hcedge.inputs.limits import Limits
from hcedge.inputs.packets import plan
from hcedge.inputs.scenes import CLIP_MEGAPIXELS, THUMBNAIL, Clip, Shown, choose_frames

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream
    from av.container import InputContainer

# FFmpeg has hundreds of decoders and can follow links to other files. An upload reaches only what browsers play.
_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4")
_MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = re.compile(rb"\x18\x53\x80\x67(?=([^\0].{7}))", re.S)
_MATROSKA_HEADER_BYTES = 128
_BRIEF_SECONDS = 0.05  # A frame that shows for longer is decoded even if no other depends on it.
_PLAIN_BITS = 12  # for a pixel of 8-bit 4:2:0 video, which the prices are for
_ALPHA_ID_BYTES = 8
_TRUNCATED = "cannot decode the video: the file is truncated or damaged, and part of the picture is missing"


def container_of(data: bytes) -> str | None:
    """Return FFmpeg's name for the container if `data` begins as a video."""
    if data.startswith(_MATROSKA_SIGNATURE):
        return "matroska"
    return "mp4" if data[4:8] == b"ftyp" and not format_of(data) else None


def decode(data: bytes, container: str, budget: Budget) -> Clip:
    """Choose the frames of the track that a browser plays. The limits are checked before the packets are decoded."""
    with from_extra("av", "video", "a video"):
        import av
    if container == "matroska" and _is_cut_short(data):
        raise InputError(_TRUNCATED)
    try:
        # Opening a file would decode some frames of every track, if it were allowed a decoder.
        with av.open(io.BytesIO(data), "r", format=container, options={"codec_whitelist": "none"}) as file:
            stream = _default_track(file)
            player = _Player(stream, _read_packets(file, stream, budget.limits), budget)
            clip = choose_frames(player.play(), budget)
            return replace(clip, skipped_scenes=clip.skipped_scenes + player.missed_changes)
    except av.FFmpegError as error:
        causes = "it is truncated, damaged or past the limit clip_megapixels"
        raise InputError(f"cannot decode the video ({error.strerror}): {causes}") from error


def _is_cut_short(data: bytes) -> bool:
    """Compare a WebM file's length with the one in its header, because FFmpeg takes an early end for the real one."""
    if not (segment := _MATROSKA_SEGMENT.search(data, endpos=_MATROSKA_HEADER_BYTES)):
        return False
    width = 9 - segment[1][0].bit_length()  # The number of leading zeros tells how many bytes the length takes.
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(segment[1][:width], "big") & unknown
    return length != unknown and segment.end() + width + length > len(data)


def _default_track(file: "InputContainer") -> "VideoStream":
    tracks = [track for track in file.streams.video if not track.disposition & track.disposition.attached_pic]
    stream = max(tracks, key=lambda track: bool(track.disposition & track.disposition.default), default=None)
    if stream is None or stream.codec_context is None or stream.codec_context.name not in _DECODERS:
        raise InputError("the file is truncated, or has no video in H.264, HEVC, VP8, VP9, AV1 or MPEG-4")
    for track in file.streams:
        if track is not stream:
            track.discard = track.discard.all
    return stream


def _read_packets(file: "InputContainer", stream: "VideoStream", limits: Limits) -> "list[Packet[VideoStream]]":
    limits.check(decoded_frames=stream.frames)
    limits.check_size(stream.codec_context.width or 1, stream.codec_context.height or 1, in_clip=True)
    packets, megabytes = [], 0.0
    for packet in file.demux(stream):
        if packet.size:
            packets.append(packet)
            megabytes += packet.size / 1e6  # An MP4's index can name the same bytes many times.
            limits.check(decoded_frames=len(packets), file_megabytes=megabytes)
    if not packets or any(packet.is_corrupt for packet in packets) or _lacks_packets(stream, packets):
        raise InputError(_TRUNCATED)
    return packets


def _lacks_packets(stream: "VideoStream", packets: "list[Packet[VideoStream]]") -> bool:
    """An MP4 states its number of frames. It may also be trimmed to fewer, so its running time has to agree."""
    end = max((packet.pts or 0) + (packet.duration or 0) for packet in packets)
    return len(packets) < stream.frames and end < (stream.start_time or 0) + (stream.duration or 0)


class _Player:
    """Decodes as many of a track's packets as the budget allows."""

    def __init__(self, stream: "VideoStream", packets: "list[Packet[VideoStream]]", budget: Budget) -> None:
        from av import CodecContext
        from av.video.reformatter import VideoReformatter

        self._stream, self._packets, self._budget, self.missed_changes = stream, packets, budget, 0
        shown = sorted({packet.pts or 0: packet.duration or 1 for packet in packets if not packet.is_discard}.items())
        if not shown:
            raise InputError("the video shows no frame")
        self._starts = np.array([start for start, _ in shown])
        self._seconds = (np.r_[self._starts, sum(shown[-1])] - self._starts[0]) * float(stream.time_base or 0)
        budget.limits.check(seconds=round(self._seconds[-1], 1))
        # A WebM file's alpha is a second video, whose packets ride on those of the first.
        has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
        self._decoders: list[VideoCodecContext] = [stream.codec_context]
        if has_alpha and stream.codec_context.name in ("vp8", "vp9"):
            self._decoders.append(cast("VideoCodecContext", CodecContext.create(stream.codec_context.name, "r")))
        most = min(budget.limits.clip_megapixels, budget.limits.megapixels, 2000)
        for decoder in self._decoders:  # A frame may be larger than the header says. FFmpeg counts its padding too.
            decoder.options, decoder.thread_count = {"max_pixels": str(int(most * 1e6) + 2**19)}, 1
        self._shrink, self._to_thumbnail = VideoReformatter().reformat, VideoReformatter().reformat
        self._to_rgb = VideoReformatter().reformat

    def play(self) -> Iterator[Shown]:
        """Yield the decoded frames. One counts as shown until the next that is decoded."""
        earlier = None
        for frame, alpha in self._decode(self._plan()):
            self._budget.limits.check_size(frame.width, frame.height, in_clip=True)
            if frame.is_corrupt:
                raise InputError(_TRUNCATED)
            number = max(int(np.searchsorted(self._starts, frame.pts or 0, "right")) - 1, 0)
            if earlier and number <= earlier.number:
                number = earlier.number + 1  # A browser shows frames in this order, whatever their timestamps say.
            start = float(self._seconds[min(number, len(self._starts))])
            if earlier:
                yield replace(earlier, seconds=start - earlier.start)
            earlier = self._shown(frame, alpha, number, start)
        if not earlier:
            raise InputError(_TRUNCATED)
        yield replace(earlier, seconds=float(self._seconds[-1]) - earlier.start)

    def _plan(self) -> Flags:
        """Price the packets by the first frame, because the header need not tell its true size and depth."""
        packets, decoder = self._packets, self._decoders[0]
        sizes = np.array([packet.size + len(self._alpha_bytes(packet)) for packet in packets], float)
        self._budget.spend(self._cost(sizes[0]))
        decoder.decode(packets[0])
        decoder.decode(None)
        decoder.flush_buffers()
        costs = np.array([self._cost(size) for size in sizes])
        brief = _BRIEF_SECONDS / float(self._stream.time_base or 1)
        disposable = np.array([_is_disposable(each, decoder.name) and (each.duration or 0) < brief for each in packets])
        keys = np.array([packet.is_keyframe for packet in packets])
        chosen, self.missed_changes = plan(sizes, keys, disposable, costs, self._budget.left - STEP_COST)
        return chosen

    def _cost(self, size: float) -> float:
        """The cost of a packet of so many bytes, at the size and depth that the decoders last met."""
        pixel_price, byte_price = PRICES[self._decoders[0].name]
        depth = max(form.padded_bits_per_pixel / _PLAIN_BITS, 1) if (form := self._decoders[0].format) else 1
        megapixels = max(decoder.width * decoder.height for decoder in self._decoders) / 1e6
        layers = 3 if self._decoders[1:] else 1  # Alpha is decoded too, and every frame is composed at once.
        return layers * (STEP_COST + pixel_price * depth * megapixels) + byte_price * size / 1e6

    def _decode(self, chosen: Flags) -> "Iterator[tuple[VideoFrame, VideoFrame | None]]":
        """Yield each frame with its alpha. The decoder starts afresh at a key frame that follows a gap."""
        from av import Packet

        decoder, alpha, earliest = self._decoders[0], None, -math.inf
        for index in np.flatnonzero(chosen):
            packet = self._packets[index]
            if index and packet.is_keyframe and not chosen[index - 1]:
                yield from ((frame, alpha) for frame in decoder.decode(None))
                decoder.flush_buffers()
                earliest = packet.pts or 0  # Frames that are shown before it depend on the group that was cut short.
            if (packet.pts or 0) >= earliest:
                coded_alpha = self._alpha_bytes(packet)
                self._budget.spend(self._cost(packet.size + len(coded_alpha)))
                if coded_alpha:
                    alpha = next(iter(self._decoders[1].decode(Packet(coded_alpha))), alpha)
                yield from ((frame, alpha) for frame in decoder.decode(packet))
        yield from ((frame, alpha) for frame in decoder.decode(None))

    def _alpha_bytes(self, packet: "Packet[VideoStream]") -> bytes:
        if not (self._decoders[1:] and packet.has_sidedata("matroska_block_additional")):
            return b""
        return bytes(packet.get_sidedata("matroska_block_additional"))[_ALPHA_ID_BYTES:]

    def _shown(self, frame: "VideoFrame", alpha: "VideoFrame | None", number: int, start: float) -> Shown:
        """Keep the frame at the working size and with square pixels. It is converted to RGB only if it is chosen."""
        stretch = min(max(float(self._stream.sample_aspect_ratio or 1), 1 / 4), 4)
        scale = min(math.sqrt(CLIP_MEGAPIXELS * 1e6 / (frame.width * stretch * frame.height)), 1)
        size = max(round(frame.width * stretch * scale), 1), max(round(frame.height * scale), 1)
        small = self._shrink(frame, *size)
        render = partial(self._render, small, alpha)
        if alpha:
            image = render()
            return Shown(number, start, 0, image.resize(THUMBNAIL, Image.Resampling.BOX, reducing_gap=1), image.copy)
        thumbnail = self._to_thumbnail(small, *THUMBNAIL, "rgb24", interpolation="AREA")
        return Shown(number, start, 0, Image.fromarray(thumbnail.to_ndarray()), render)

    def _render(self, frame: "VideoFrame", alpha: "VideoFrame | None") -> Image.Image:
        image = Image.fromarray(self._to_rgb(frame, format="rgb24").to_ndarray())
        if alpha:
            plane = alpha.planes[0]
            mask = Image.frombytes("L", (plane.width, plane.height), bytes(plane), "raw", "L", plane.line_size)
            image.putalpha(mask.resize(image.size, Image.Resampling.BILINEAR))
        with suppress(KeyError):
            return _displayed(image, bytes(frame.side_data["DISPLAYMATRIX"]))
        return image


def _is_disposable(packet: "Packet[VideoStream]", codec: str) -> bool:
    """In H.264, a packet that begins with a slice of reference level 0 is one that no other frame depends on."""
    return packet.is_disposable or (codec == "h264" and bytes(memoryview(packet)[4:5]) == b"\1")


def _displayed(image: Image.Image, matrix: bytes) -> Image.Image:
    """Apply a display matrix as browsers do: any mirroring, and then the nearest quarter turn."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    if a * d < b * c:
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(-90 * round(math.atan2(b, a) / (math.pi / 2)), expand=True)
