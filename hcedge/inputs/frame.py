"""One decoded frame, which OCR and the image tower share."""

from PIL import Image

from hcedge.inputs.pictures import Box, find_pictures

_MID_GREY = (128, 128, 128)  # White and black lettering both stay visible on it.


class Frame:
    """An upright sRGB frame. It is searched for pictures once, when they are first asked for."""

    def __init__(self, image: Image.Image, number: int = 0) -> None:
        self.number = number
        self.image = image
        """The pixels in RGB or, if the frame has transparency, in RGBA."""
        self.flat = image
        """The pixels in RGB, with any transparency composited on mid-grey."""
        if image.mode != "RGB":
            self.flat = Image.new("RGB", image.size, _MID_GREY)
            self.flat.paste(image, mask=image)
        self._pictures: list[Box] | None = None

    @property
    def pictures(self) -> list[Box]:
        """The parts of the frame that are worth a look of their own, with the most likely picture first."""
        if self._pictures is None:
            self._pictures = find_pictures(self.flat)
        return self._pictures
