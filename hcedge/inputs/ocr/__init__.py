"""Reading a missing caption from the image. The networks are loaded when the first one is read."""

from hcedge.inputs.ocr.agreement import word_agreement
from hcedge.inputs.ocr.readers import (
    OCR_VERSION,
    CaptionReader,
    bundled_reader,
    check_programs,
    full_precision_reader,
    reader_version,
)
from hcedge.inputs.ocr.stock import ScriptModel

__all__ = [
    "OCR_VERSION",
    "CaptionReader",
    "ScriptModel",
    "bundled_reader",
    "check_programs",
    "full_precision_reader",
    "reader_version",
    "word_agreement",
]
