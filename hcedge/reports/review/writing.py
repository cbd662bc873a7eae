"""Writing the review page. Users' text enters it only as JSON, which the script shows only as text."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from multiprocessing.pool import ThreadPool
from pathlib import Path
from string import Template
from typing import Any, BinaryIO

from PIL import Image

from hcedge.errors import InferenceError, InputError
from hcedge.host.progress import printable, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.prediction import FailedPrediction
from hcedge.inputs import images
from hcedge.inputs.limits import Limits
from hcedge.reports.markup import data_url
from hcedge.reports.review.ordering import Upload

# A picture is shrunk by its shorter side, which keeps the lettering of a long screenshot legible.
_SHORTER_SIDE, _SHORTER_SIDE_OF_OTHER_FRAMES = 480, 240
_MOST_PIXELS, _LONGEST_SIDE = 2_000_000, 16_000
_SWATCH_SIDE = 8  # An upload that is not yet chosen is shown with only this many pixels a side.


def write_page(file: BinaryIO, path: Path, classifier: Classifier, uploads: Sequence[Upload], total: int) -> None:
    """Write each upload's pictures as they are made, and then the list, which the script reads as the page opens.

    The browser keeps decisions under a hash of the page's path and content, so no other page can find them.
    """
    html, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    identity = hashlib.sha256(os.fsencode(path.absolute()))

    def write(text: str) -> None:
        identity.update(data := text.encode())
        file.write(data)

    write(Template(html).substitute(style=style, script_hash=allowed))
    rows = []
    with ThreadPool(classifier.backend.workers) as pool:
        drawn = pool.imap(partial(_pictures, classifier.preprocessor.limits), uploads)
        for upload, pictures in zip(uploads, progress(drawn, "Pictures", total=len(uploads)), strict=True):
            write(_json_block("pictures", pictures.pop("frames", [])))
            rows.append(_row(upload) | pictures)
    page = {"name": path.stem, "model": classifier.identity, "total": total, "uploads": rows}
    write(_json_block("page", page))
    write(f"{_json_block('identity', identity.hexdigest()[:32])}<script>{script}</script>\n")


def _row(upload: Upload) -> dict[str, Any]:
    meme, result = upload.meme, upload.prediction
    given = {} if meme.caption is None else {"text": meme.caption}
    row = {
        "id": printable(meme.id),
        # This stays a string until it is downloaded, because JavaScript would round an id as long as a post's.
        "record": json.dumps({"id": meme.id, "img": str(Path(os.fsdecode(meme.image)).absolute()), **given}),
        "caption": meme.caption,
        "score": upload.score,
        "label": upload.label,
        "doubt": upload.doubt,
    }
    if isinstance(result, FailedPrediction):  # A moderator cannot act on the error's remedy.
        return row | {"error": printable(result.cause.fault), "code": result.code}
    match = result.match and {"id": printable(result.match.id), "label": result.match.label}
    outputs = [name for name, flagged in result.labels.items() if flagged and len(result.labels) > 1]
    return row | {
        "flagged": result.label,
        "read": result.text,
        "unread": result.unread,
        "skipped": result.skipped_scenes,
        "match": match,
        "outputs": outputs,
    }


def _pictures(limits: Limits, upload: Upload) -> dict[str, Any]:
    """Return the frames that were scored, with the one that gave the score first, or nothing if none can be decoded."""
    deciding = 0 if upload.prediction.error else upload.prediction.frame
    try:
        frames = images.frames(upload.meme.image, limits, enough=_SHORTER_SIDE)
    except (InputError, InferenceError):
        return {}
    first, *others = (frame.flat for frame in sorted(frames, key=lambda frame: frame.number != deciding))
    shown = [_shrunk(first, _SHORTER_SIDE), *(_shrunk(other, _SHORTER_SIDE_OF_OTHER_FRAMES) for other in others)]
    return {"frames": shown, "swatch": data_url(first, _SWATCH_SIDE, "webp")}


def _shrunk(image: Image.Image, shorter_side: int) -> str:
    scale = min(shorter_side / min(image.size), math.sqrt(_MOST_PIXELS / math.prod(image.size)))
    return data_url(image, min(math.ceil(scale * max(image.size)), _LONGEST_SIDE), "webp", quality=55, method=2)


def _json_block(name: str, value: object) -> str:
    """With no "<" in it, the JSON cannot end its element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" class="{name}">{text}</script>\n'
