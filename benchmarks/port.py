"""Measure what a simple port loses on labelled memes: hcedge's cleaning, the search for pictures, and OCR.

python benchmarks/port.py BUNDLE MEMES

Each row is the bundle's own variant with one step left out, beside the same variant with every step and given captions.
"""

from dataclasses import replace
from pathlib import Path

import click
import msgspec
import numpy as np
from tokenizers import Tokenizer

import hcedge
from hcedge.evaluation.metrics import auroc
from hcedge.inference.predictor import Predictor
from hcedge.reports import tables


@click.command(help=__doc__)
@click.argument("bundle", type=Path)
@click.argument("manifest", type=Path)
def main(bundle, manifest):
    classifier, memes = hcedge.Classifier(bundle), list(hcedge.Manifest(manifest))
    ours, truth = classifier.preprocessor, np.array([bool(int(meme.label)) for meme in memes])
    alone = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    differ = sum(alone.encode(meme.caption).ids != ours.windows(meme.caption)[0] for meme in memes)
    click.echo(f"tokenizer.json alone gives other ids for {differ} of {len(memes)} captions.")
    whole = replace(ours, settings=msgspec.structs.replace(ours.settings, find_views=False))
    port = Predictor("port", whole, classifier.backend, classifier.outputs)
    captioned = [(meme.image, meme.caption) for meme in memes]
    routes = {
        "hcedge": (classifier, captioned),
        "no search for pictures": (port, captioned),
        "nor a caption": (port, [(image, "") for image, _ in captioned]),
    }
    table, expected = [("route", "AUROC", "flagged", "flags lost", "flags gained")], None
    for name, (predictor, pairs) in routes.items():
        scores, flagged = np.array([(result.score, result.label) for result in predictor.predict_many(pairs)]).T
        expected = flagged if expected is None else expected
        counts = (flagged.sum(), np.sum(flagged < expected), np.sum(flagged > expected))
        table.append((name, tables.percent(auroc(truth, scores)), *(f"{count:.0f}" for count in counts)))
    click.echo(tables.aligned(table))


if __name__ == "__main__":
    main()
