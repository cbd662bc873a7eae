"""What a bundle says about its OCR."""

from typing import Annotated, Literal

import msgspec

DETECTOR, RECOGNISER = "ocr_detector", "ocr_recogniser"


class Script(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A further recogniser, which is tried on the lines that the first one cannot read."""

    name: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_]+$")]
    engine: Literal["pp-ocr", "tesseract"]

    @property
    def graph(self) -> str:
        """The name of a PP-OCR recogniser's graph in each variant."""
        return f"{RECOGNISER}_{self.name}"

    @property
    def file(self) -> str:
        """The path of a Tesseract model in the bundle."""
        return f"ocr/{self.name}.traineddata"


class OcrSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A bundle that has these settings also has the graphs DETECTOR and RECOGNISER in each variant."""

    scripts: tuple[Script, ...] = ()
