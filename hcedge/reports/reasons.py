"""The report of `hcedge why`, for a terminal and as one HTML page."""

import base64
import io
from xml.etree.ElementTree import Element

from PIL import Image

from hcedge.inference.occlusion import GRID, Reasons
from hcedge.reports.markup import page, sections, tag
from hcedge.reports.tables import Section, Table, percent

_WORDS_SHOWN = 12
_EFFECT = "An effect is the change in log-odds that hiding the part undoes. A positive one raises the score."
_RAISES, _LOWERS = "214,39,40", "31,99,198"
_STRONGEST_TINT = 0.55
_LEAST_SCALE = 0.5  # If no effect reaches this many log-odds, even the largest is drawn pale.
_STYLE = """
input:not(:checked) ~ div { filter: blur(8px) } input:not(:checked) ~ .picture { filter: blur(28px) }
label { width: fit-content; max-width: 100% }
.picture { position: relative; width: 448px; max-width: 100% }
.picture img { display: block; width: 100%; height: auto }
.regions { position: absolute; inset: 0; display: grid; color: white; text-shadow: 0 0 3px black; font-size: 13px }
.regions div { padding: 2px 4px }
"""


def reason_sections(reasons: Reasons) -> list[Section]:
    """Return the report as paragraphs and tables."""
    return [
        *_verdict(reasons),
        _EFFECT,
        _words(reasons),
        "The effect of each region of the picture:",
        _regions(reasons),
        *_nearest(reasons),
    ]


def reason_page(reasons: Reasons) -> str:
    """Return a self-contained page, on which the meme's picture and words are blurred until they are clicked."""
    nearest = _nearest(reasons)
    return page(
        "Why this score",
        tag("style", _STYLE),
        *sections([*_verdict(reasons), f"{_EFFECT} Click the words or the picture to show them."]),
        tag("h2", "Words"),
        _blurred(tag("div", *sections([reasons.caption, _words(reasons)]))),
        tag("h2", "Regions"),
        tag("p", "This is the picture as the model sees it. Red regions raise the score, and blue ones lower it."),
        _blurred(_tinted_picture(reasons)),
        *([tag("h2", "Known memes"), *sections(nearest)] if nearest else []),
    )


def _verdict(reasons: Reasons) -> list[str]:
    result = reasons.prediction
    lines = [
        f"Model {result.model} scores this meme {result.score:.4f}. It is {'' if result.label else 'not '}flagged."
    ]
    if match := result.match:
        name = " ".join(match.id.split())
        lines.append(f"The label is not the model's: the meme matches {name}, which is {_decision(match.label)}.")
    return ["\n".join(lines)]


def _words(reasons: Reasons) -> Section:
    if not reasons.words:
        return "The meme has no words."
    largest = sorted(reasons.words, key=lambda word: abs(word.effect))[-_WORDS_SHOWN:]
    shown = [word for word in reasons.words if word in largest]
    rows = ((word.text, f"{word.effect:+.2f}", f"{word.score_without:.4f}") for word in shown)
    return [("word", "effect", "score without it"), *rows]


def _regions(reasons: Reasons) -> Table:
    effects = {(region.row, region.column): f"{region.effect:+.2f}" for region in reasons.regions}
    inner = [""] * (GRID - 2)
    rows = (
        (name, *(effects[row, column] for column in range(GRID))) for row, name in enumerate(["top", *inner, "bottom"])
    )
    return [("", "left", *inner, "right"), *rows]


def _nearest(reasons: Reasons) -> list[Section]:
    if not reasons.nearest:
        return [] if reasons.nearest is None else ["The file of known memes is empty."]
    rows = (
        (known.id, _decision(known.label), f"{known.similarity:.2f}", percent(known.shared_words))
        for known in reasons.nearest
    )
    return [[("nearest known meme", "decision", "picture similarity", "words shared"), *rows]]


def _decision(label: int) -> str:
    return "blocked" if label else "allowed"


def _blurred(content: Element) -> Element:
    return tag("label", tag("input", type="checkbox"), content, title="Show")


def _tinted_picture(reasons: Reasons) -> Element:
    scale = max(_LEAST_SCALE, *(abs(region.effect) for region in reasons.regions))
    cells = []
    for region in sorted(reasons.regions, key=lambda region: (region.row, region.column)):
        colour, opacity = _RAISES if region.effect > 0 else _LOWERS, _STRONGEST_TINT * abs(region.effect) / scale
        cells.append(tag("div", f"{region.effect:+.2f}", style=f"background: rgba({colour},{opacity:.2f})"))
    file = io.BytesIO()
    Image.fromarray(reasons.picture).save(file, "PNG")
    return tag(
        "div",
        tag("img", src=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", alt="the meme"),
        tag("div", *cells, class_="regions", style=f"grid-template: repeat({GRID}, 1fr) / repeat({GRID}, 1fr)"),
        class_="picture",
    )
