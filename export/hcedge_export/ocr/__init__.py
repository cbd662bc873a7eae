"""Putting OCR into a bundle: its graphs for each variant, and the recognisers for further scripts."""

from hcedge_export.model.scripts import find_scripts
from hcedge_export.ocr.exporting import OcrExport, ocr_available

__all__ = ["OcrExport", "find_scripts", "ocr_available"]
