"""Measure a bundle's OCR against the captions in manifests, and what it costs on images with no text.

    python benchmarks/ocr.py BUNDLE MEMES... [--no-text IMAGE]...

Recall is the share of the captions' words that OCR also gives, in any order, and precision is the share of OCR's words
that are in the captions. A meme that is refused as unread loses all its words. AUROC is over the other memes.
"""

import statistics
import time

import click
from sklearn.metrics import roc_auc_score

from hcedge import Classifier, Manifest
from hcedge.errors import UnreadTextError
from hcedge.inputs.ocr.agreement import words
from hcedge.reports import tables

ROUNDS = 30


def timed(classifier, image, caption):
    """Return the prediction, or None if the text is unread, and the milliseconds that it took."""
    start = time.perf_counter()
    try:
        prediction = classifier.predict(image, caption)
    except UnreadTextError:
        prediction = None
    return prediction, 1000 * (time.perf_counter() - start)


def measure(classifier, memes):
    timed(classifier, memes[0].image, None)
    read, milliseconds = zip(*(timed(classifier, meme.image, None) for meme in memes), strict=True)
    given = [words(meme.caption) for meme in memes]
    found = [words((prediction and prediction.text) or "") for prediction in read]
    common = sum((ours & theirs).total() for ours, theirs in zip(found, given, strict=True))
    recall, precision = (common / max(sum(counts.total() for counts in side), 1) for side in (given, found))
    scored = [(meme, prediction) for meme, prediction in zip(memes, read, strict=True) if prediction]
    labels, aurocs = [meme.label for meme, _ in scored], ""
    if all(label in (0, 1) for label in labels) and len(set(labels)) == 2:
        with_captions = classifier.predict_many((meme.image, meme.caption) for meme, _ in scored)
        sides = ([result.score for result in with_captions], [prediction.score for _, prediction in scored])
        aurocs = " / ".join(f"{100 * roc_auc_score(labels, scores):.1f}" for scores in sides)
    unread = f"{len(memes) - len(scored)} of {len(memes)}"
    return f"{recall:.1%}", f"{precision:.1%}", unread, aurocs, f"{statistics.mean(milliseconds):.0f} ms"


def no_text_cost(classifier, image):
    """The two kinds of call take turns, so that both meet the same load."""
    rounds = [[timed(classifier, image, caption)[1] for caption in (None, "tea and cake")] for _ in range(ROUNDS)]
    without, given = map(statistics.median, zip(*rounds, strict=True))
    return f"{image}: {without:.1f} ms with no caption and {given:.1f} ms with one, which is {without / given:.2f}x"


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("manifests", nargs=-1)
@click.option("--no-text", "pictures", multiple=True, help="An image that has no text.")
@click.option("--precision", default="auto", help="The variant's precision. By default, it is the fastest one.")
def main(bundle, manifests, pictures, precision):
    classifier = Classifier(bundle, "cpu", precision)
    table = [("memes", "word recall", "precision", "unread", "AUROC, given / read", "upload to score")]
    table += [(path, *measure(classifier, list(Manifest(path)))) for path in manifests]
    click.echo(f"{classifier.variant} on {classifier.backend.hardware}\n{tables.aligned(table)}")
    for image in pictures:
        click.echo(no_text_cost(classifier, image))


if __name__ == "__main__":
    main()
