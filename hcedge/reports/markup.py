"""Building HTML pages as element trees. Text enters only as text nodes, which the serialiser escapes."""

import base64
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from xml.etree.ElementTree import Element, tostring

from PIL import Image

from hcedge.errors import InputError
from hcedge.host.progress import printable
from hcedge.inputs import images
from hcedge.inputs.limits import Limits
from hcedge.manifests import Meme
from hcedge.reports.tables import Section

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_LONGEST_FIGURE = 30  # A cell of up to this many characters, such as a rate with its interval, stays on one line.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em } h2 { font-size: 1.15em; margin: 1.8em 0 .5em } p { white-space: pre-line }
.table { overflow-x: auto; margin: 1em 0 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em 1.2em .25em 0; text-align: left; border-bottom: 1px solid #dde2e9 }
table { font-size: 14px } th { vertical-align: bottom } .figure { white-space: nowrap }
.row { display: flex; flex-wrap: wrap; gap: 1em } svg { width: 400px; max-width: 100%; font-size: 12px }
figure { margin: 0; width: 190px; font-size: 13px; overflow-wrap: anywhere; white-space: pre-line }
figure img { width: 190px; height: 190px; object-fit: contain; background: #eef1f5 }
figure label span { display: block; max-height: 9em; overflow: auto }
label { display: block; width: fit-content; cursor: pointer; overflow: hidden } input { position: absolute; opacity: 0 }
input:not(:checked) ~ * { filter: blur(8px) } input:not(:checked) ~ :is(img, .regions) { filter: blur(24px) }
label:has(:focus-visible) { outline: 2px solid #1f63c6 }
.regions { position: relative; display: grid; grid-auto-columns: 1fr; width: min(448px, 90vw); aspect-ratio: 1 }
.regions img { position: absolute; width: 100% }
.regions div { z-index: 1 } .regions span { padding: 1px 4px; font-size: 12px; color: white; background: #000b }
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
    def cell(name: str, text: str) -> Element:
        return tag(name, text, class_="figure") if name == "td" and len(text) <= _LONGEST_FIGURE else tag(name, text)

    def table(rows: Sequence[Sequence[str]]) -> Element:
        lines = (tag("tr", *(cell("td" if i else "th", text) for text in row)) for i, row in enumerate(rows))
        return tag("div", tag("table", *lines), class_="table")

    return [tag("p", part) if isinstance(part, str) else table(part) for part in parts]


def blurred(*content: Element) -> Element:
    """Blur the content until it is clicked."""
    return tag("label", tag("input", type="checkbox"), *content, title="Show")


def contact_sheet(title: str, memes: Iterable[tuple[Meme, str]], embed: Limits | None) -> list[Element]:
    """List each meme's id and a note. With `embed`, also show its image and caption, blurred until clicked."""
    cards = [tag("h2", title), row := tag("div", class_="row")]
    for meme, note in memes:
        row.append(card := tag("figure", tag("figcaption", tag("b", str(meme.id)), tag("div", note))))
        if embed is not None:
            with suppress(InputError):
                picture = tag("img", src=data_url(next(images.frames(meme.image, embed)).flat, 360), alt="meme")
                card.append(blurred(picture, tag("span", " ".join((meme.caption or "").split()))))
    return cards


def data_url(image: Image.Image, side: int, kind: str = "jpeg", **encoding: int) -> str:
    """Return a copy with no metadata, and with at most `side` pixels a side, as an address that a page can hold."""
    copy, file = image.copy(), io.BytesIO()
    copy.thumbnail((side, side))
    copy.info.clear()
    copy.save(file, kind, **encoding)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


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
