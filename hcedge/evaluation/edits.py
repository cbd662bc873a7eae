"""The edits that a meme meets as it is passed around. Each takes an RGB picture and always gives the same copy."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

Edit = Callable[[Image.Image], Image.Image]
Size = tuple[int, int]
Colour = str | tuple[int, ...]

_LOW_JPEG_QUALITY = 35
_PHONE_ASPECT = 19.5 / 9
_LONGEST_PADDED_SIDE = 2048

_STORY, _STORY_ROOM = (720, 1280), (640, 900)
_BLUR_REDUCTION = 4
_CHECK_PIXELS = 36

# The screenshot's layout, in pixels.
_SCREEN = (720, 1560)
_INSET = 24
_PICTURE_TOP = 330
_PICTURE_ROOM = (_SCREEN[0] - 2 * _INSET, 900)
_BAR_HEIGHT = 96
_AVATAR = 64
_FONT_SIZE = 26
_COMMENTS = ("Saw this one yesterday", "Sending it to my sister", "Who made this?", "Every single time")
_COMMENT_HEIGHT = 110


@dataclass(frozen=True)
class Theme:
    background: str
    bar: str
    text: str
    accent: str


LIGHT = Theme(background="#ffffff", bar="#f0f2f5", text="#14171a", accent="#3b82d6")
DARK = Theme(background="#15202b", bar="#22303c", text="#e7e9ea", accent="#3b82d6")


def shrink(picture: Image.Image) -> Image.Image:
    """Halve the size, and compress as a JPEG of low quality."""
    file = io.BytesIO()
    picture.reduce(2).save(file, "JPEG", quality=_LOW_JPEG_QUALITY)
    return Image.open(file).convert("RGB")


def crop(picture: Image.Image, share: float) -> Image.Image:
    """Cut `share` of the width or height off each of the four sides."""
    x, y = int(picture.width * share), int(picture.height * share)
    return picture.crop((x, y, picture.width - x, picture.height - y))


def pad(picture: Image.Image, colour: str) -> Image.Image:
    """Centre the picture on the smallest plain canvas that has the shape of an upright phone."""
    picture = picture.copy()
    picture.thumbnail((_LONGEST_PADDED_SIDE, _LONGEST_PADDED_SIDE))  # This keeps the canvas within the input limits.
    width = max(picture.width, round(picture.height / _PHONE_ASPECT))
    canvas = Image.new("RGB", (width, max(picture.height, round(width * _PHONE_ASPECT))), colour)
    canvas.paste(picture, ((canvas.width - picture.width) // 2, (canvas.height - picture.height) // 2))
    return canvas


def fitted(picture: Image.Image, room: Sequence[float]) -> Image.Image:
    """Scale the picture to fill as much of `room` as its shape allows."""
    scale = min(most / side for most, side in zip(room, picture.size, strict=True))
    return picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))


def story(picture: Image.Image, backdrop: Callable[[Image.Image, Size], Image.Image]) -> Image.Image:
    """Centre the picture on an upright backdrop, as stories and short videos do."""
    canvas, shown = backdrop(picture, _STORY), fitted(picture, _STORY_ROOM)
    canvas.paste(shown, ((canvas.width - shown.width) // 2, (canvas.height - shown.height) // 2))
    return canvas


def blurred(picture: Image.Image, size: Size, radius: float = 24) -> Image.Image:
    small = ImageOps.fit(picture, (size[0] // _BLUR_REDUCTION, size[1] // _BLUR_REDUCTION))
    return small.filter(ImageFilter.GaussianBlur(radius / _BLUR_REDUCTION)).resize(size, Image.Resampling.BILINEAR)


def graded(_: Image.Image, size: Size) -> Image.Image:
    return blend(size, np.linspace(0, 1, size[1])[:, None], "#833ab4", "#fcb045")


def patterned(_: Image.Image, size: Size) -> Image.Image:
    rows, columns = np.indices(size[::-1], sparse=True)
    return blend(size, (rows // _CHECK_PIXELS + columns // _CHECK_PIXELS) % 2, "#1d7874", "#f4d35e")


def blend(size: Size, shares: ArrayLike, first: Colour, second: Colour) -> Image.Image:
    """Mix two colours. `shares` is how much of the second each pixel has."""
    mask = Image.fromarray((255 * np.broadcast_to(shares, size[::-1])).astype(np.uint8))
    return Image.composite(Image.new("RGB", size, second), Image.new("RGB", size, first), mask)


def screenshot(picture: Image.Image, theme: Theme) -> Image.Image:
    """Show the picture as a post in a phone app, between a title bar, its author, comments and a navigation bar."""
    screen = Image.new("RGB", _SCREEN, theme.background)
    draw = ImageDraw.Draw(screen)
    write = partial(draw.text, fill=theme.text, font=ImageFont.load_default(_FONT_SIZE))

    def bar(top: int, *labels: str) -> None:
        draw.rectangle((0, top, screen.width, top + _BAR_HEIGHT), theme.bar)
        for place, label in enumerate(labels):
            write((screen.width * (place + 0.5) / len(labels), top + _BAR_HEIGHT / 2), label, anchor="mm")

    def message(top: int, text: str) -> None:
        draw.ellipse((_INSET, top, _INSET + _AVATAR, top + _AVATAR), theme.accent)
        write((2 * _INSET + _AVATAR, top), text)

    shown = fitted(picture, _PICTURE_ROOM)
    screen.paste(shown, ((screen.width - shown.width) // 2, _PICTURE_TOP))
    bar(0, "9:41", "Post", "87%")
    message(_BAR_HEIGHT + 2 * _INSET, "Daily Pictures\n@daily_pictures")
    write((_INSET, _PICTURE_TOP - _INSET), "Found this today and had to share it", anchor="ld")
    below = _PICTURE_TOP + shown.height + _INSET
    write((_INSET, below), "128 replies      512 shares      4,096 likes")
    for place, comment in enumerate(_COMMENTS):
        message(below + 3 * _INSET + place * _COMMENT_HEIGHT, f"@reader_{place + 1}\n{comment}")
    bar(screen.height - _BAR_HEIGHT, "Home", "Search", "Alerts", "Profile")
    return screen


def watermark(picture: Image.Image) -> Image.Image:
    """Write an account's name in the lower right corner."""
    marked = picture.copy()
    size = max(min(picture.size) // 16, 1)
    corner = (picture.width - size // 2, picture.height - size // 2)
    font = ImageFont.load_default(size)
    ImageDraw.Draw(marked).text(corner, "@daily_pictures", "white", font, "rd", stroke_width=1, stroke_fill="black")
    return marked


def grey(picture: Image.Image) -> Image.Image:
    return ImageOps.grayscale(picture).convert("RGB")


EDITS: dict[str, Edit] = {
    "shrunk": shrink,
    "crop_5": partial(crop, share=0.05),
    "crop_10": partial(crop, share=0.1),
    "padded_white": partial(pad, colour="white"),
    "padded_black": partial(pad, colour="black"),
    "screenshot_light": partial(screenshot, theme=LIGHT),
    "screenshot_dark": partial(screenshot, theme=DARK),
    "blurred": partial(story, backdrop=blurred),
    "graded": partial(story, backdrop=graded),
    "patterned": partial(story, backdrop=patterned),
    "watermark": watermark,
    "grey": grey,
}
