"""Measure the review page: how well its order finds wrong labels, and how quick it is in Chromium.

python -m benchmarks.review labels BUNDLE m3/train.jsonl
python -m benchmarks.review page BUNDLE harmless/
"""

import itertools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import psutil

from hcedge import Classifier, Manifest
from hcedge.evaluation.doubts import feature_row
from hcedge.inference.score_table import infer_memes
from hcedge.reports.review.ordering import order_uploads
from hcedge.reports.review.writing import write_page
from hcedge.reports.tables import aligned

FLIPPED, SEEN = 0.05, 0.1

# Each step is timed until the frame that shows it has been drawn, with its picture decoded.
STEPS = """async ([step, count]) => {
  const times = [], list = document.getElementById("list");
  const press = (key) => dispatchEvent(new KeyboardEvent("keydown", { key }));
  const steps = { decide: () => press("b"), scroll: () => (list.scrollTop += list.clientHeight) };
  for (let done = 0; done < count; done++) {
    const start = performance.now();
    steps[step]();
    await document.querySelector("#stage img")?.decode();
    await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    times.push(performance.now() - start);
  }
  return times;
}"""


@click.group(help=__doc__)
@click.option("--threads", type=int)
@click.pass_context
def main(context, threads):
    context.obj = threads


def logistic_order(features, labels):
    """The peer: scikit-learn's logistic regression, out of five folds."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import scale

    chances = cross_val_predict(LogisticRegression(C=0.003), scale(features), labels, method="predict_proba")[:, 1]
    return np.argsort(-np.abs(labels - chances))


@main.command()
@click.argument("bundle")
@click.argument("memes")
@click.option("--seeds", default=10)
@click.pass_obj
def labels(threads, bundle, memes, seeds):
    """Flip 5% of the labels, and count those in the page's first tenth. The model's scores play no part in this."""
    manifest, classifier = Manifest(memes), Classifier(bundle, threads=threads)
    rows = zip(infer_memes(classifier, manifest, len(manifest)), manifest.truth(), strict=True)
    scored, truth = zip(*(row for row in rows if not row[0][1].prediction.error), strict=True)
    scored = [(replace(meme, id=row), inference) for row, (meme, inference) in enumerate(scored)]
    features, found = np.array([feature_row(inference.features) for _, inference in scored], float), []
    for seed in range(seeds):
        flipped = np.random.default_rng(seed).choice(len(truth), round(FLIPPED * len(truth)), replace=False)
        noisy = np.array(truth) ^ np.isin(np.arange(len(truth)), flipped)
        orders = [upload.meme.id for upload in order_uploads(scored, noisy.tolist())], logistic_order(features, noisy)
        found.append([np.isin(flipped, order[: int(SEEN * len(truth))]).mean() for order in orders])
    click.echo(f"{len(flipped)} of {len(truth)} labels are flipped. This many of them are in the first tenth:")
    table = [*enumerate(found), ("mean", np.mean(found, axis=0))]
    table = [(str(seed), *(f"{share:.1%}" for share in shares)) for seed, shares in table]
    click.echo(aligned([("seed", "the page", "logistic regression"), *table]))


@main.command()
@click.argument("bundle")
@click.argument("memes")
@click.option("--uploads", default=2000, help="The memes are repeated until there are this many.")
@click.pass_obj
def page(threads, bundle, memes, uploads):
    """Time a large page. The memes are scored once, and each repeat gets its own copy of the picture."""
    from tests.browser import chromium

    listed = [replace(meme, caption=meme.caption or "tea and cake") for meme in Manifest(memes)]
    with tempfile.TemporaryDirectory() as folder, Classifier(bundle, threads=threads) as classifier:
        scored = order_uploads(infer_memes(classifier, listed, len(listed)), [None] * len(listed))
        path, start = Path(folder, "review.html"), time.perf_counter()
        with path.open("wb") as file:
            write_page(file, path, classifier, list(itertools.islice(itertools.cycle(scored), uploads)), uploads)
        click.echo(
            f"{uploads} uploads: {path.stat().st_size / 1e6:.0f} MB, written in {time.perf_counter() - start:.0f} s"
        )
        with chromium() as browser:
            time_in_browser(browser, path)


def browser_seconds():
    """Return the CPU time of all of Chromium's processes. With no GPU, that includes drawing."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True) if "chrom" in child.name())


def time_in_browser(browser, path, count=50):
    tab = browser.new_page(viewport={"width": 1440, "height": 900})
    start, used = time.perf_counter(), browser_seconds()
    tab.goto(path.as_uri())
    tab.wait_for_selector("#stage img")
    click.echo(f"load: {time.perf_counter() - start:.1f} s, with {browser_seconds() - used:.1f} s of CPU time")
    for name, step, key in (("scroll", "scroll", "Home"), ("decide", "decide", "Home"), ("unblurred", "decide", "n")):
        tab.keyboard.press(key)
        used = browser_seconds()
        median, p95 = np.percentile(tab.evaluate(STEPS, [step, count]), [50, 95])
        cpu = 1000 * (browser_seconds() - used) / count
        click.echo(f"{name}: median {median:.0f} ms, p95 {p95:.0f} ms, with {cpu:.0f} ms of CPU time")


if __name__ == "__main__":
    main()
