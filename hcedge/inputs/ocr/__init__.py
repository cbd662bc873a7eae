"""Reading a missing caption from the image. OpenCV and the networks are loaded when the first one is read."""

from hcedge.inputs.ocr.agreement import word_agreement
from hcedge.inputs.ocr.readers import CaptionReader, bundled_reader, full_precision_reader, reader_version
from hcedge.inputs.ocr.stock import ScriptModel

__all__ = [
    "CaptionReader",
    "ScriptModel",
    "bundled_reader",
    "full_precision_reader",
    "read_caption",
    "reader_version",
    "word_agreement",
]


def read_caption(frames, threads):  # type: ignore[no-untyped-def]
    from hcedge.inputs.limits import Limits

    return full_precision_reader(threads).read(frames, Limits())
