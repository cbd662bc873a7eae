"""One decoded frame, which OCR and the image tower share."""

from PIL import Image

from hcedge.arrays import Pixels
from hcedge.bundle.settings import Preprocessing
from hcedge.inputs import resizing
from hcedge.inputs.pictures import Box, find_pictures

_MID_GREY = (128, 128, 128)  # White and black lettering both stay visible on it.


class Frame:
    """An upright sRGB frame at the working size. It is searched for pictures once, when they are first asked for."""

    def __init__(self, image: Image.Image, number: int = 0, *, scored: bool = True, reduced: bool = False) -> None:
        self.number = number
        self.scored = scored
        """Whether the tower sees it. The other frames of a clip are for OCR alone."""
        self.reduced = reduced
        """Whether it is a JPEG that was decoded at a fraction of its size."""
        self.image = image
        """The pixels in RGB or, if the frame has transparency, in RGBA."""
        self._flat = image if image.mode == "RGB" else None
        self._pictures: list[Box] | None = None

    @property
    def flat(self) -> Image.Image:
        """The pixels in RGB, with any transparency composited on mid-grey."""
        if self._flat is None:
            self._flat = Image.new("RGB", self.image.size, _MID_GREY)
            self._flat.paste(self.image, mask=self.image)
        return self._flat

    @property
    def pictures(self) -> list[Box]:
        """The parts of the frame that are worth a look of their own, with the most likely picture first."""
        if self._pictures is None:
            self._pictures = find_pictures(self.flat)
        return self._pictures

    def boxes(self, settings: Preprocessing) -> list[Box]:
        """Choose the parts to score. An animation's later frames keep only the likeliest picture and the whole."""
        boxes = self.pictures if settings.find_views else [Box(0, 0, *self.flat.size)]
        return list(dict.fromkeys([boxes[0], max(boxes, key=lambda box: box.area)])) if self.number else boxes

    def squashed(self, settings: Preprocessing, *, fast: bool) -> list[Pixels]:
        """Return the parts to score, as the image tower takes them."""
        parts = (self.flat if box == (0, 0, *self.flat.size) else self.flat.crop(box) for box in self.boxes(settings))
        if first := settings.first_size:
            parts = (part.resize((first, first), Image.Resampling.BICUBIC) for part in parts)
        return [resizing.squash(part, settings.image_size, fast=fast) for part in parts]
