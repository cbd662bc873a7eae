"""What is compared when memes are matched: what a file keeps of a meme, and what is taken from an upload."""

import hashlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

import msgspec
import numpy as np
from PIL import Image

from hcedge.arrays import Floats
from hcedge.bundle.baseline import unit_length
from hcedge.errors import InputError, MissingExtraError, UnreadTextError
from hcedge.inference.known import outline, seal
from hcedge.inference.known.codes import CODE_BITS, code, random_signs
from hcedge.inference.known.words import Caption
from hcedge.inference.towers import Features
from hcedge.inputs import captions, images
from hcedge.inputs.frame import Frame
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor

ALLOWED, BLOCKED = 0, 1

_STORED = np.dtype("<f2")
_IN_THE_PICTURE = 0.5  # A given caption is the picture's lettering if OCR reads this share of it there.

_Value = TypeVar("_Value")


class Evidence(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a file keeps of a meme, beside its captions and its file's hash."""

    features: bytes
    """The image tower's features for the first picture of each scene."""
    outline_code: bytes | None = None
    """An entry that came from format 1 has none."""
    outlines: bytes | None = None
    """A blocked meme has one for each row of the features, unless it is blank."""
    needs_caption: bool = False
    """Whether the meme was blocked only together with words that are not in its picture."""
    seal: bytes | None = None
    """An allowed still has one."""
    sketch: bytes | None = None
    """An allowance from format 1 has this in place of a seal."""


def _lazy(compute: Callable[[Any], _Value]) -> Callable[[Any], _Value]:
    """Keep a method's result. Before Python 3.12, `cached_property` would take one lock for all uploads."""

    @wraps(compute)
    def kept(self: Any) -> _Value:
        if compute not in self._kept:
            self._kept[compute] = compute(self)
        value: _Value = self._kept[compute]
        return value

    return kept


class Query:
    """A meme that has been through the towers. Whatever takes further work is computed when it is first needed."""

    def __init__(self, meme: PreparedMeme, features: Features, preprocessor: Preprocessor) -> None:
        self.meme, self.features, self._preprocessor = meme, unit_length(features.image), preprocessor
        self.is_read = meme.ocr_text is not None or meme.unread is not None
        self.caption = _cleaned(meme.caption, read=self.is_read)
        self.further_captions = [_cleaned(text, read=False) for text in meme.further_captions]
        self.has_ocr = True
        """This turns false if `lettering` finds that OCR is not installed."""
        self._kept: dict[object, Any] = {}

    @_lazy
    def pictures(self) -> list[outline.Picture]:
        return list(map(outline.Picture, self.meme.pixels))

    @_lazy
    def lettering(self) -> Caption | None:
        """Return the words in the picture, whatever caption came with it, or None if they cannot be read."""
        if self.is_read:
            return None if self.meme.unread else self.caption
        try:
            return _cleaned(self._preprocessor.read_caption(self._source), read=True)
        except (InputError, MissingExtraError) as error:
            self.has_ocr = isinstance(error, UnreadTextError)
            return None

    @_lazy
    def file(self) -> bytes | None:
        """Return the file's bytes, or None for a PIL image or an array."""
        if isinstance(self._source, str | os.PathLike):
            return images.read_file(self._source, self._preprocessor.limits)
        return bytes(self._source) if isinstance(self._source, bytes | bytearray | memoryview) else None

    @_lazy
    def file_hash(self) -> str | None:
        return None if (data := self.file()) is None else hashlib.sha256(data).hexdigest()

    @_lazy
    def frames(self) -> list[Frame]:
        return list(images.frames(self.file() or self._source, self._preprocessor.limits))

    @_lazy
    def still(self) -> Image.Image | None:
        """Return the image at its own resolution, or None for a clip, of which only some frames are ever looked at."""
        is_still = (header := self._header()) is not None and not getattr(header, "is_animated", False)
        return self.frames()[0].image if is_still and len(self.frames()) == 1 else None

    def is_jpeg(self) -> bool:
        return getattr(self._header(), "format", None) == "JPEG"

    def evidence(self, label: int) -> Evidence:
        """Keep only each frame's first picture. A later one may be a whole screenshot, which is like any other."""
        firsts = np.unique(self.meme.frame_numbers, return_index=True)[1].tolist()
        outlines = {row: found for row in firsts if not (found := self.pictures()[row].outline()).is_blank}
        rows = list(outlines) or firsts
        features, outline_code = encode(self.features[rows]), code(self.pictures()[rows[len(rows) // 2]].projections())
        if label == ALLOWED:
            still = self.still()
            return Evidence(features, outline_code, seal=None if still is None else seal.seal(still))
        packed = outline.pack(list(outlines.values())) if outlines else None
        return Evidence(features, outline_code, packed, needs_caption=not self._is_caption_in_picture())

    def _is_caption_in_picture(self) -> bool:
        """Lettering that OCR cannot read is taken to be the caption. With no OCR at all, nothing shows that it is."""
        if (lettering := self.lettering()) is None:
            return self.has_ocr or not self.caption.letters
        return self.caption.share_in(lettering) >= _IN_THE_PICTURE

    def _header(self) -> object:
        """Return the image as Pillow opens it without decoding it, or None for a video."""
        with suppress(OSError):
            return Image.open(io.BytesIO(data)) if (data := self.file()) else self._source
        return None

    @property
    def _source(self) -> images.ImageSource:
        assert self.meme.source is not None
        return self.meme.source


def project(features: Floats, caption: Caption, common: Floats) -> Floats:
    """Project picture and words with equal weight, or else the memes on one template would hide each other."""
    picture = directions(features, common).mean(axis=0) @ random_signs(len(common), CODE_BITS)
    return unit_length(picture) + caption.projections()


def directions(features: Floats, common: Floats) -> Floats:
    """Remove the unit vector `common`, which all memes share and which tells none apart, and scale to length 1."""
    return unit_length(features - np.outer(features @ common, common))


def encode(values: Floats) -> bytes:
    return values.astype(_STORED).tobytes()


def decode(data: bytes, *shape: int) -> Floats:
    return np.frombuffer(data, _STORED).reshape(-1, *shape).astype(np.float32)


def _cleaned(text: str, *, read: bool) -> Caption:
    return Caption(captions.clean(text, repair=True), read)
