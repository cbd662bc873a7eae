"""Putting OCR into a bundle: its graphs for each variant, and the recognisers for further scripts."""

from hcedge_export.ocr.exporting import OcrExport, ocr_available
from hcedge_export.ocr.scripts import find_scripts

__all__ = ["OcrExport", "find_scripts", "ocr_available"]
