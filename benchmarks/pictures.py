"""Fit the score that finds a picture by its edges, and measure what it finds.

    python benchmarks/pictures.py fit MEMES...      prints the weights in hcedge/inputs/outlines.py
    python benchmarks/pictures.py check MEMES...    the share of pictures found, and what ordinary memes cost

Each meme is used as it is, and once in surroundings that are drawn at random. Check on other memes than you fit on.
"""

import io
import random
import time
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw
from scipy.optimize import minimize

from hcedge import InputError, Limits
from hcedge.evaluation import edits
from hcedge.inputs import images, outlines
from hcedge.inputs.pictures import Box, find_pictures, trim
from hcedge.manifests.sources import list_memes
from hcedge_export import drawing

KINDS = (
    "blurred",
    "graded",
    "patterned",
    "light",
    "blurred",
    "patterned",
    "dark",
    "noisy",
    "light",
    "graded",
    "desktop",
)
CANVASES = ((720, 1280), (720, 1280), (720, 1560), (1280, 720), (900, 900))
FOUND = 0.8  # of the union of two boxes
EXTRA_SHARE = 0.02  # of the memes as they are may get a further picture. Some of them are screenshots.
HIDDEN, PENALTY, HARDEST, ROUNDS = 8, 0.1, 15, 5
PHONE = 5  # the place of that measure


def backdrop(kind, picture, size, rng):
    if kind == "blurred":
        dimming = rng.choice([1, 1, 0.7])
        return edits.blurred(picture, size, rng.uniform(12, 40)).point(lambda level: int(level * dimming))
    if kind == "noisy":
        grain = rng.choice([1, 3, 8, 20])
        noise = np.random.default_rng(grain).integers(256, size=(size[1] // grain, size[0] // grain, 3), dtype=np.uint8)
        return Image.fromarray(noise).resize(size, rng.choice([Image.Resampling.NEAREST, Image.Resampling.BICUBIC]))
    (y, x), period = np.ogrid[: size[1], : size[0]], rng.randrange(12, 70)
    gradients = [lambda: y / size[1], lambda: (x + y) / sum(size)]
    patterns = [
        lambda: (x // period + y // period) % 2,
        lambda: (x + y) // period % 2,
        lambda: y // period % 2,
        lambda: x // period % 2,
        lambda: np.hypot(x % period - period / 2, y % period - period / 2) < period / 3,
        lambda: (x % period < 3) | (y % period < 3),
    ]
    shares = rng.choice(gradients if kind == "graded" else patterns)()
    return edits.blend(size, shares, *(tuple(rng.randbytes(3)) for _ in range(2)))


def screenshot(picture, theme, rng):
    """Scroll the app, and sometimes show the picture from edge to edge, or cut the screenshot down."""
    width, height = edits.fitted(picture, (672, 900)).size
    top = rng.randrange(130, max(1460 - height, 131))
    screen = Image.fromarray(np.roll(edits.screenshot(picture, theme), top - 330, axis=0))
    if width == 672 and rng.random() < 0.3:
        screen.paste(picture.resize((width := 720, height)), (0, top))
    start, end = (max(top - rng.randrange(100, 300), 0), top + height + 300) if rng.random() < 0.2 else (0, 1560)
    box = Box((720 - width) // 2, top - start, (720 - width) // 2 + width, top - start + height)
    return screen.crop((0, start, 720, min(end, 1560))), box


def desktop(picture, rng):
    """Show the picture on a card between two lines of text, on a wide page with a bar and a menu."""
    theme, shown = (
        rng.choice([edits.LIGHT, edits.LIGHT, edits.DARK]),
        edits.fitted(picture, [rng.randrange(480, 680)] * 2),
    )
    page = Image.new("RGB", (1920, 1080), rng.choice([theme.bar, "#c8ccd4" if theme is edits.LIGHT else "black"]))
    draw, left, top = ImageDraw.Draw(page), rng.randrange(500, 800), rng.randrange(200, 960 - shown.height)
    box, side = Box(left, top, left + shown.width, top + shown.height), rng.randrange(15, 90)
    above, below = rng.randrange(80, top - 90), min(box.bottom + rng.randrange(80, 300), 1070)
    draw.rectangle((0, 0, 1920, 60), theme.accent)
    draw.rectangle((left - side, above, box.right + side, below), theme.background)
    for place in ((left, above + 20), (left, below - 50), *((40, y) for y in range(140, rng.randrange(500, 1040), 60))):
        draw.text(place, "Some words of the page"[: rng.randrange(4, 22)], theme.text, font_size=24)
    page.paste(shown, box)
    return page, box


def surrounded(kind, picture, rng):
    if kind == "desktop":
        return desktop(picture, rng)
    if kind in ("light", "dark"):
        return screenshot(picture, edits.LIGHT if kind == "light" else edits.DARK, rng)
    size = rng.choice(CANVASES)
    scale = rng.choice([0.6, 0.75] if size[0] == size[1] else [1, 0.9, 0.8, 0.7])
    shown, canvas = edits.fitted(picture, [scale * side for side in size]), backdrop(kind, picture, size, rng)
    across, down = (rng.random(), rng.random()) if rng.random() < 0.3 else (0.5, rng.choice([0.5, 0.5, 0.35]))
    left, top = int((size[0] - shown.width) * across), int((size[1] - shown.height) * down)
    canvas.paste(shown, (left, top))
    if rng.random() < 0.6:
        canvas.save(file := io.BytesIO(), "JPEG", quality=rng.choice([70, 85, 92]))
        canvas = Image.open(file).convert("RGB")
    return canvas, Box(left, top, left + shown.width, top + shown.height)


def drawn(number, rng):
    """Real memes are rich in edges, so these add what is unlike them: soft colours, flat shapes, stripes and noise."""
    size, cells = (rng.randrange(300, 700), rng.randrange(300, 700)), rng.choice([2, 4, 12])
    colours = Image.frombytes("RGB", (cells, cells), bytes(60 + level // 2 for level in rng.randbytes(3 * cells**2)))
    picture = [
        lambda: colours.resize(size, Image.Resampling.BILINEAR),
        lambda: drawing.draw_shape(rng.choice(list(drawing.COLOURS)), rng),
        lambda: colours.resize(size, Image.Resampling.BILINEAR),
        lambda: Image.frombytes("RGB", (1, 3), rng.randbytes(9)).resize(size, Image.Resampling.NEAREST),
        lambda: colours.resize(size, Image.Resampling.BILINEAR),
        lambda: backdrop(rng.choice(["noisy", "noisy", "patterned"]), None, (size[0] // 2, size[1]), rng),
    ][number % 6]()
    draw, (width, height) = ImageDraw.Draw(picture), picture.size
    for _ in range(rng.choice([0, 0, 3])):
        x, y, radius = rng.uniform(0.2, 0.8) * width, rng.uniform(0.3, 0.7) * height, rng.uniform(0.05, 0.25) * width
        draw.regular_polygon((x, y, radius), rng.choice([3, 4, 4, 30]), fill=tuple(rng.randbytes(3)))
    for place in rng.choice([[], [], [0.5], [0.1, 0.9], [0.1, 0.9]]):
        size = width // rng.randrange(7, 15)
        draw.text((width / 2, height * place), "TEA TIME", "white", anchor="mm", font_size=size)
    return picture


def cases(sources, most):
    rng = random.Random(0)
    for number in range(most * len(sources) // 3):
        yield "drawn", (picture := drawn(number, rng)), None
        if number % 2 == 0:
            yield "drawn, surrounded", *surrounded(rng.choice(KINDS), picture, rng)
    for source in sources:
        memes = list(list_memes(Path(source)))
        for number, meme in enumerate(rng.sample(memes, min(most, len(memes)))):
            try:
                picture = next(images.frames(meme.image, Limits())).flat
            except InputError:
                continue
            yield "ordinary", picture, None
            yield (kind := KINDS[number % len(KINDS)]), *surrounded(kind, picture, rng)


def overlaps(boxes, frame, truth):
    """How well each box fits the picture, with or without its own margins."""
    boxes, best = np.reshape(boxes, (-1, 4)), 0
    for box in (truth, trim(frame, truth)):
        shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0).prod(axis=1)
        best = np.maximum(best, shared / ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + box.area - shared))
    return best


def measured(examples):
    """Give each frame's measures, how well each rectangle fits, and last how well the whole frame does."""
    for kind, frame, truth in examples:
        whole = trim(frame, Box(0, 0, *frame.size))
        rectangles, measures = outlines.measure_rectangles(frame, whole)
        fits = overlaps([*rectangles, whole], frame, truth) if truth else np.r_[np.zeros(len(rectangles)), 1]
        yield kind, measures.T, fits


def fit(frames):
    """Fit a softmax over each frame's rectangles and "none", which scores 0, on the rectangles that score highest."""
    frames = [(kind, measures, fits) for kind, measures, fits in frames if len(measures) and fits.max() > FOUND]
    width = frames[0][1].shape[1]
    weights = np.random.default_rng(0).normal(0, 0.3, (width + 1) * HIDDEN)

    def forward(weights, measures):
        hidden = (measures @ weights[HIDDEN:].reshape(width, HIDDEN)).clip(0)
        return hidden, hidden @ weights[:HIDDEN]

    def loss(weights, measures, right, counts):
        starts, (hidden, scores) = np.cumsum([0, *counts[:-1]]), forward(weights, measures)
        odds = np.exp(scores - np.repeat(np.maximum.reduceat(scores, starts), counts)) + 1e-100
        total, good = np.add.reduceat(odds, starts), np.add.reduceat(odds * right, starts)
        slope = odds / np.repeat(total, counts) - odds * right / np.repeat(good, counts)
        gradient = np.r_[slope @ hidden, (measures.T @ (np.outer(slope, weights[:HIDDEN]) * (hidden > 0))).ravel()]
        return np.log(total / good).sum() + PENALTY * weights @ weights, gradient + 2 * PENALTY * weights

    # A meme in the shape of a phone is often a screenshot, so it is no example of a frame without a picture.
    taught = [(measures, fits) for kind, measures, fits in frames if kind != "ordinary" or not measures[0, PHONE]]
    chosen = [{len(measures), *np.argsort(-fits)[:10].tolist()} for measures, fits in taught]
    for _ in range(ROUNDS):
        rows, right = [], []
        for (measures, fits), kept in zip(taught, chosen, strict=True):
            kept.update(np.argsort(-forward(weights, measures)[1])[:HARDEST].tolist())
            rows.append(np.pad(measures, ((0, 1), (0, 0)))[sorted(kept)])
            right.append(fits[sorted(kept)] > max(FOUND, fits.max() - 0.08))
        batch = np.concatenate(rows).astype(float), np.concatenate(right), [len(each) for each in rows]
        weights = minimize(loss, weights, batch, jac=True, method="L-BFGS-B", options={"maxiter": 120}).x.round(2)
    best = [forward(weights, measures)[1].max() for kind, measures, _ in frames if kind == "ordinary"]
    print(*map(tuple, weights[HIDDEN:].reshape(width, HIDDEN).tolist()), sep="\n")
    print(tuple(weights[:HIDDEN].tolist()), round(-np.quantile(best, 1 - EXTRA_SHARE), 2), sep=", ")


def check(examples):
    results, seconds = defaultdict(list), []
    for kind, frame, truth in examples:
        started = time.process_time()
        boxes = find_pictures(frame)
        seconds += [time.process_time() - started] * (kind == "ordinary")
        results[kind].append(overlaps(boxes, frame, truth).max() > FOUND if truth else len(boxes))
    print(f"ordinary: {np.mean(results.pop('ordinary')):.3f} pictures a meme, in {1000 * np.mean(seconds):.1f} ms")
    print(f"drawn: {np.mean(results.pop('drawn')):.3f} pictures a meme")
    for kind, found in results.items():
        print(f"{kind}: {np.mean(found):.0%} of {len(found)} found")


@click.command()
@click.argument("task", type=click.Choice(["fit", "check"]))
@click.argument("memes", nargs=-1, required=True)
@click.option("--most", default=250, help="How many memes to take from each source.")
def main(task, memes, most):
    if task == "fit":
        fit(measured(cases(memes, most)))
    else:
        check(cases(memes, most))


if __name__ == "__main__":
    main()
