"""Drawn memes with made-up features and readings, so that these tests need neither towers nor OCR."""

import io
from types import SimpleNamespace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hcedge import Limits, UnreadTextError
from hcedge.inference.known import KnownMemes, Query, Space, decide
from hcedge.inference.towers import Features
from hcedge.inputs import images
from hcedge.inputs.preprocessing import PreparedMeme

WIDTH = 256
SPACE = Space("tiny", "a" * 64, np.eye(WIDTH, dtype=np.float32)[0])
CAPTION = "when the kettle is on and\nthe biscuits have all gone"


def open_known(path, space=SPACE, **options):
    return KnownMemes(path, space, None, **options)


def scene(seed, size=(400, 300)):
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, "slategrey")
    for _ in range(30):
        x, y = rng.integers(size)
        box = (x - 20, y - 20, x + rng.integers(60), y + rng.integers(60))
        ImageDraw.Draw(image).ellipse(box, tuple(rng.integers(256, size=3).tolist()))
    return image


def written(image, text, place=(50, 45), height=24, ink="white", rim="black"):
    image, font = image.copy(), ImageFont.load_default(height)
    ImageDraw.Draw(image).text(place, text, ink, font, stroke_width=int(bool(rim)), stroke_fill=rim)
    return image


def meme(seed, text=CAPTION):
    return written(scene(seed), text)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def query(image, lettering=CAPTION, caption=None, *, further=(), features=0):
    """OCR reads `lettering`, and cannot read the text if that is None. A list of images is a clip.

    All pictures have the same features unless `features` says otherwise, so only pixels and words tell them apart.
    """

    def read_caption(_):
        if lettering is None:
            raise UnreadTextError("unread")
        return lettering

    if isinstance(image, list):
        frames, image = image, saved(image[0], save_all=True, append_images=image[1:], compress_level=1)
    else:
        frames = [frame.flat for frame in images.frames(image, Limits())]
    pixels = np.stack([np.asarray(frame.resize((224, 224))) for frame in frames])
    unread = UnreadTextError("unread") if caption is None and lettering is None else None
    read = lettering if caption is None else None
    numbers = list(range(len(frames)))
    prepared = PreparedMeme(
        pixels, numbers, [[0]], read, caption or read or "", unread, source=image, further_captions=further
    )
    rows = np.tile(np.random.default_rng(features).normal(size=WIDTH).astype(np.float32), (len(frames), 1))
    return Query(prepared, Features(rows, rows), SimpleNamespace(limits=Limits(), read_caption=read_caption))


def remember(known, label, name, *arguments, **options):
    event, evidence = decide(query(*arguments, **options), label, name)
    known.remember([(event, evidence)])
    return event.id


def found(known, *arguments, **options):
    match = known.find(query(*arguments, **options))
    return match and match.id
