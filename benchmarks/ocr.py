"""OCR's cost and word recall, against the captions in a manifest.

    python benchmarks/ocr.py BUNDLE MEMES

Recall counts each caption's words (runs of letters and digits, in lower case) that OCR also gives, in any order.
"""

import re
import statistics
import time
from collections import Counter

import click

from hcedge import Classifier, Manifest


def words(text):
    return Counter(re.findall(r"\w+", text.lower()))


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("memes")
def main(bundle, memes):
    preprocessor, memes = Classifier(bundle, "cpu").preprocessor, list(Manifest(memes))
    preprocessor.read_caption(memes[0].image)
    seconds, found = [], 0
    for meme in memes:
        start = time.perf_counter()
        text = preprocessor.read_caption(meme.image)
        seconds.append(time.perf_counter() - start)
        found += (words(meme.caption) & words(text)).total()
    recall = found / sum(words(meme.caption).total() for meme in memes)
    click.echo(
        f"{len(memes)} memes: word recall {recall:.1%}, "
        f"median {1000 * statistics.median(seconds):.0f} ms, mean {1000 * statistics.mean(seconds):.0f} ms"
    )


if __name__ == "__main__":
    main()
