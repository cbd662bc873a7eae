"""The report of `hcedge why`, for a terminal and as one HTML page."""

from xml.etree.ElementTree import Element

from PIL import Image

from hcedge.inference.occlusion import GRID, Reasons
from hcedge.reports.markup import blurred, data_url, page, sections, tag
from hcedge.reports.tables import Section, Table, percent

_WORDS_SHOWN = 12
_DECISIONS = ("allowed", "blocked")
_EFFECT = "A part's effect is what it adds to the log-odds of the score."
_RAISES, _LOWERS = "214,39,40", "31,99,198"
_STRONGEST_TINT = 0.55
_LEAST_SCALE = 0.5  # If no effect reaches this many log-odds, even the largest is drawn pale.


def reason_sections(reasons: Reasons) -> list[Section]:
    """Return the report as paragraphs and tables."""
    regions = ["The effect of each region of the picture:", _regions(reasons)]
    return [_verdict(reasons), _EFFECT, _words(reasons), *regions, *_nearest(reasons)]


def reason_page(reasons: Reasons) -> str:
    """Return a self-contained page, on which the meme's picture and words are blurred until they are clicked."""
    return page(
        "Why this score",
        *sections([_verdict(reasons), f"{_EFFECT} Click the words or the picture to show them."]),
        tag("h2", "Words"),
        blurred(*sections([reasons.caption, _words(reasons)])),
        tag("h2", "Regions"),
        tag("p", "This is the picture as the model sees it. Red regions raise the score, and blue ones lower it."),
        blurred(_tinted_picture(reasons)),
        *sections(_nearest(reasons)),
    )


def _verdict(reasons: Reasons) -> str:
    result = reasons.prediction
    verdict = (
        f"Model {result.model} scores this meme {result.score:.4f}. It is {'' if result.label else 'not '}flagged."
    )
    if match := result.match:
        name = " ".join(match.id.split())
        verdict += f"\nThe label is not the model's: the meme matches {name}, which is {_DECISIONS[match.label]}."
    return verdict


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
        (known.id, _DECISIONS[known.label], f"{known.similarity:.2f}", percent(known.shared_words))
        for known in reasons.nearest
    )
    return [[("nearest known meme", "decision", "picture similarity", "words shared"), *rows]]


def _tinted_picture(reasons: Reasons) -> Element:
    scale = max(_LEAST_SCALE, *(abs(region.effect) for region in reasons.regions))
    picture = tag("img", src=data_url(Image.fromarray(reasons.picture), len(reasons.picture)), alt="the meme")
    grid = tag("div", picture, class_="regions")
    for region in reasons.regions:
        colour, opacity = _RAISES if region.effect > 0 else _LOWERS, _STRONGEST_TINT * abs(region.effect) / scale
        style = f"grid-area: {region.row + 1} / {region.column + 1}; background: rgba({colour},{opacity:.2f})"
        grid.append(tag("div", tag("span", f"{region.effect:+.2f}"), style=style))
    return grid
