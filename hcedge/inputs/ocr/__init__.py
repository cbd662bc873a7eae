"""Reading a missing caption from the image. OpenCV and the networks are loaded when the first one is read."""

from hcedge.inputs.ocr.agreement import word_agreement
from hcedge.inputs.ocr.readers import CaptionReader, bundled_reader, full_precision_reader, reader_version
from hcedge.inputs.ocr.stock import ScriptModel

__all__ = [
    "CaptionReader",
    "ScriptModel",
    "bundled_reader",
    "full_precision_reader",
    "reader_version",
    "word_agreement",
]
