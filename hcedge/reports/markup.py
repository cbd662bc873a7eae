"""Building HTML pages as element trees. Text enters only as text nodes, which the serialiser escapes."""

import base64
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from xml.etree.ElementTree import Element, tostring

from hcedge.errors import InputError
from hcedge.host.progress import printable
from hcedge.inputs import images
from hcedge.inputs.limits import Limits
from hcedge.manifests import Meme
from hcedge.reports.tables import Section

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_THUMBNAIL = (360, 360)
_THUMBNAIL_QUALITY = 75
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1040px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em } h2 { font-size: 1.15em; margin: 1.8em 0 .5em } p { white-space: pre-line }
.table { overflow-x: auto; margin: 1em 0 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em 1.2em .25em 0; text-align: left; border-bottom: 1px solid #dde2e9 }
.row { display: flex; flex-wrap: wrap; gap: 1em } svg { width: 400px; max-width: 100%; font-size: 12px }
figure { margin: 0; width: 190px; font-size: 13px; overflow-wrap: anywhere; overflow: hidden }
label { display: block; cursor: pointer; overflow: hidden } input { position: absolute; opacity: 0 }
input:not(:checked) ~ img { filter: blur(16px) } input:not(:checked) ~ span { filter: blur(5px) }
label:has(:focus-visible) { outline: 2px solid #1f63c6 } label span { display: block; max-height: 9em; overflow: auto }
img { width: 190px; height: 190px; object-fit: contain; background: #eef1f5 }
"""


def tag(name: str, *children: Element | str, **attributes: object) -> Element:
    """Make an element. Write `class_` for the attribute class, and `stroke_width` for stroke-width."""
    element = Element(name, {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for child in children:
        if isinstance(child, str):
            element.text = (element.text or "") + "\n".join(map(printable, child.split("\n")))
        else:
            element.append(child)
    return element


def sections(parts: Iterable[Section]) -> list[Element]:
    def table(rows: Sequence[Sequence[str]]) -> Element:
        lines = (tag("tr", *(tag("td" if i else "th", cell) for cell in row)) for i, row in enumerate(rows))
        return tag("div", tag("table", *lines), class_="table")

    return [tag("p", part) if isinstance(part, str) else table(part) for part in parts]


def contact_sheet(title: str, memes: Iterable[tuple[Meme, str]], embed: Limits | None) -> list[Element]:
    """List each meme's id and a note. With `embed`, also show its image and caption, blurred until clicked."""

    def card(meme: Meme, note: str) -> Element:
        hidden = []
        if embed is not None:
            caption = tag("span", " ".join((meme.caption or "").split()))
            hidden = [tag("label", tag("input", type="checkbox"), *_thumbnail(meme, embed), caption, title="Show")]
        return tag("figure", *hidden, tag("figcaption", tag("b", str(meme.id)), tag("div", note)))

    return [tag("h2", title), tag("div", *(card(meme, note) for meme, note in memes), class_="row")]


def page(title: str, *body: Element) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", {"name": "viewport", "content": "width=device-width, initial-scale=1"}),
        tag("title", title),
        tag("style", _STYLE),
    )
    document = tag("html", head, tag("body", tag("h1", title), *body), lang="en")
    return f"<!doctype html>\n{tostring(document, 'unicode', method='html')}\n"


def _thumbnail(meme: Meme, limits: Limits) -> list[Element]:
    with suppress(InputError):
        picture, data = next(images.frames(meme.image, limits)).flat.copy(), io.BytesIO()
        picture.thumbnail(_THUMBNAIL)
        picture.info.clear()
        picture.save(data, "JPEG", quality=_THUMBNAIL_QUALITY)
        return [tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}", alt="meme")]
    return []
