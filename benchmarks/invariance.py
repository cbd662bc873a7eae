"""Measure how far a meme's score moves with its batch, its neighbours and the thread count.

    python benchmarks/invariance.py BUNDLE MEMES

Each row is compared with the same variant when it scores one meme at a time on one thread.
"""

import click
import numpy as np

from hcedge import Classifier, Manifest
from hcedge.reports import tables


def scores(classifier, pairs, order, batch_size):
    results = classifier.predict_many((pairs[row] for row in order), batch_size=batch_size)
    return np.array([result.score for result in results])[np.argsort(order)]


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("memes")
def main(bundle, memes):
    pairs = list(Manifest(memes).pairs())
    listed, shuffled = np.arange(len(pairs)), np.random.default_rng(0).permutation(len(pairs))
    table = [("variant", "setting", "mean difference", "largest", "changed decisions")]
    for precision in ("fp32", "int8"):
        one, two = (Classifier(bundle, "cpu", precision, threads) for threads in (1, 2))
        alone, threshold = scores(one, pairs, listed, 1), one.outputs[0].threshold
        for setting, order, batch_size in (
            ("2 threads", listed, 1),
            ("batch 32", listed, 32),
            ("shuffled 7", shuffled, 7),
        ):
            other = scores(two, pairs, order, batch_size)
            difference, changed = np.abs(other - alone), np.sum((other >= threshold) != (alone >= threshold))
            table.append((one.variant, setting, f"{difference.mean():.2g}", f"{difference.max():.2g}", str(changed)))
    click.echo(tables.aligned(table))


if __name__ == "__main__":
    main()
