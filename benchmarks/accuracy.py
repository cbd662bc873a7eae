"""Measure accuracy on real memes, beside logistic regression on the same features.

    python benchmarks/accuracy.py recipes DATA/harm-c DATA/propaganda
    python benchmarks/accuracy.py recipes DATA/harm-c --training-memes 300
    python benchmarks/accuracy.py platforms BUNDLE DATA/m3 DATA/harmless
    python benchmarks/accuracy.py prevalence BUNDLE DATA/m3/test.jsonl

A folder holds train.jsonl, dev.jsonl and test.jsonl. Every choice is made on train and dev, and test only reports.
"""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import get_args

import click
import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score, roc_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hcedge import Classifier, Manifest, evaluate
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge.host.progress import progress
from hcedge.inference.decisions import with_threshold
from hcedge.inference.towers import Features, encode_windows, score_views
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests.targets import discover_outputs
from hcedge.reports import tables
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.head import Fusion
from hcedge_export.training.dataset import load_dataset
from hcedge_export.training.fitting import Recipe, fit_head
from hcedge_export.training.labels import read_labelled
from hcedge_export.training.train import default_threshold, head_shape, recipe_preprocessing

FOLDS = 3
FOLDER = click.Path(exists=True, path_type=Path)

main = click.Group(help=__doc__)
cache_option = click.option("--cache", type=click.Path(path_type=Path), help="The folder of the feature cache.")


def load(folder, backbone, recipe, cache, held_out=("dev", "test")):
    """Return the outputs, and the rows of train and of the other splits, with this recipe's preprocessing."""
    manifests = [Manifest(folder / f"{split}.jsonl") for split in ("train", *held_out)]
    outputs = discover_outputs(manifests[:1])
    preprocessor = Preprocessor(recipe_preprocessing(backbone, recipe), backbone.tokenizer)
    train, *others = (read_labelled(manifest.path.stem, [manifest], outputs) for manifest in manifests)
    sets = [load_dataset(train, held, outputs, {}, backbone, preprocessor, cache) for held in others]
    if failures := [failure for data in sets for failure in data.failures]:
        raise click.ClickException(f"some memes could not be read: {failures}")
    return outputs, [sets[0].rows(held_out=False), *(data.rows(held_out=True) for data in sets)]


def drawn(splits, count, seed):
    """Keep `count` training memes, or all if that is None. Every model of one seed gets the same memes."""
    if count is None:
        return splits
    train = splits[0].first_views()
    kept = np.random.default_rng(seed).permutation(len(train.truth))[:count]
    columns = {name: getattr(train, name)[kept] for name in ("image", "text", "counts", "truth", "weights")}
    return [replace(train, **columns), *splits[1:]]


def side_by_side(rows):
    first = rows.first_views()
    return np.hstack([first.image, first.text])


def regression(train):
    """Fit both towers' features, with each label's penalty chosen by cross-validation. Return its scoring function."""

    def fit(labels):
        if labels.sum() < FOLDS:
            return lambda features: np.full(len(features), labels.mean())
        settings = {"cv": FOLDS, "scoring": "neg_log_loss", "max_iter": 1000, "use_legacy_attributes": False}
        search = LogisticRegressionCV(Cs=np.logspace(-4, -1, 7), l1_ratios=[0], **settings)
        model = make_pipeline(StandardScaler(), search).fit(side_by_side(train), labels)
        return lambda features: model.predict_proba(features)[:, 1]

    models = list(map(fit, train.main_truth.T))
    return lambda features: np.column_stack([model(features) for model in models])


def compare(backbone, outputs, splits, fusions, recipe, seed, *, with_regression):
    """Yield each model's name and its test figures, at the threshold that `train` would give it."""
    train, dev, test = splits

    def figures(threshold, scores):
        return LabelledScores.of(with_threshold(outputs, threshold), test.main_truth, scores).summary()

    for fusion in fusions:
        head = fit_head(head_shape(backbone, fusion, len(outputs)), train, dev, seed, recipe)
        yield (
            (fusion, recipe),
            figures(default_threshold(train, dev, dev.main_scores(head), recipe), test.main_scores(head)),
        )
    if with_regression:
        score, point = regression(train), OperatingPoint.parse("f1" if len(outputs) > 1 else 0.5)
        threshold = point.meet(dev.main_truth, score(side_by_side(dev))).threshold
        yield ("logistic regression", f"{recipe}'s inputs"), figures(threshold, score(side_by_side(test)))


@main.command("recipes")
@click.argument("folders", nargs=-1, required=True, type=FOLDER)
@click.option("--backbone", default="ViT-B-32", show_default=True)
@click.option("--fusion", "fusions", multiple=True, default=["align"], type=click.Choice(get_args(Fusion)))
@click.option("--recipe", "recipes", multiple=True, default=["default"], type=click.Choice(get_args(Recipe)))
@click.option("--training-memes", type=click.IntRange(1), help="Train on this many, drawn afresh for each seed.")
@click.option("--seeds", default=5, show_default=True)
@cache_option
def compare_recipes(folders, backbone, fusions, recipes, training_memes, seeds, cache):
    """Give test figures in points, as means and standard deviations over the seeds."""
    backbone = load_backbone(backbone)
    for folder in folders:
        runs = defaultdict(list)
        for recipe in recipes:
            outputs, splits = load(folder, backbone, recipe, cache)
            for seed in range(seeds):
                sample = drawn(splits, training_memes, seed)
                fresh = seed == 0 or training_memes  # The regression has no randomness of its own.
                for name, figures in compare(backbone, outputs, sample, fusions, recipe, seed, with_regression=fresh):
                    runs[name].append(figures)
        names = ("auroc", "weighted_f1", "accuracy") if len(outputs) == 1 else ("auroc", "micro_f1", "macro_f1")
        table = [("model", "recipe", *names)]
        for row, results in runs.items():
            points = 100 * np.array([[result[name] for result in results] for name in names])
            table.append(
                (*row, *(f"{p.mean():.1f}" + (f" ± {p.std(ddof=1):.1f}" if len(p) > 1 else "") for p in points))
            )
        click.echo(f"{folder.name}, {backbone.spec}, {seeds} seeds\n\n{tables.markdown(table)}\n")


def ranking(truth, scores):
    """Give the AUROC, and the best recall within 1% and 5% false positives."""
    false_rate, recall, _ = roc_curve(truth, scores, drop_intermediate=False)
    figures = roc_auc_score(truth, scores), *(recall[false_rate <= limit].max() for limit in (0.01, 0.05))
    return " / ".join(f"{100 * figure:.1f}" for figure in figures)


def calibration(truth, scores):
    """Give the cross-entropy, and the mean gap between score and share of positives over the scores' tenths."""
    gap = sum(abs(np.sum(scores[rows] - truth[rows])) for rows in np.array_split(np.argsort(scores), 10))
    return f"{log_loss(truth, scores):.3f}", f"{100 * gap / len(truth):.1f}"


@main.command()
@click.argument("bundle", type=FOLDER)
@click.argument("folder", type=FOLDER)
@click.argument("harmless", type=FOLDER)
@click.option("--backbone", default="ViT-B-32", show_default=True, help="The bundle's, for the regression.")
@click.option("--readings", type=click.Path(path_type=Path), help="Save what OCR read here, as JSON.")
@cache_option
def platforms(bundle, folder, harmless, backbone, readings, cache):
    """Give each platform's test figures with captions given, read and empty, and the flags on harmless uploads.

    The bundle must be trained on the folder's train.jsonl. An upload with unread text is ranked by its picture alone.
    """
    linear = regression(load(folder, load_backbone(backbone), "default", cache, ["dev"])[1][0])
    test, ordinary = Manifest(folder / "test.jsonl"), list(Manifest(harmless))
    memes, truth = list(test), test.truth()
    with Classifier(bundle) as classifier:

        def encoded(caption):
            return encode_windows(classifier.backend, classifier.preprocessor.windows(caption))

        uploads = progress(
            classifier.infer_many((meme.image, None) for meme in memes + ordinary),
            "Reading",
            total=len(memes + ordinary),
        )
        predictions, read = zip(*((found.prediction, found.features) for found in uploads), strict=True)
        empty = encoded("")
        features = {
            "given": [Features(found.image, encoded(meme.caption)) for meme, found in zip(memes, read, strict=False)],
            "read": read[: len(memes)],
            "empty": [Features(found.image, empty) for found in read[: len(memes)]],
        }
        scores = {}
        for captions, rows in features.items():
            scores["hcedge", captions] = np.array([views.max() for views in score_views(classifier.backend, rows)])
            scores["logistic regression", captions] = linear(first_views(rows))[:, 0]
        click.echo(
            f"{classifier.variant} on {classifier.backend.hardware}: AUROC / recall at 1% / at 5% false positives\n"
        )
    if readings:
        texts = {str(meme.image): p.code or p.text for meme, p in zip(memes + ordinary, predictions, strict=True)}
        readings.write_text(json.dumps(texts, indent=1))
    source = np.array([meme.value("platform") for meme in memes])
    parts = {"all": np.ones(len(memes), bool)} | {str(name): source == name for name in np.unique(source)}
    titles = [f"{name} ({truth[rows].sum()} of {rows.sum()} hateful)" for name, rows in parts.items()]
    table = [("model", "captions", *titles, "cross-entropy", "calibration error")]
    for name, found in scores.items():
        table.append(
            (*name, *(ranking(truth[rows], found[rows]) for rows in parts.values()), *calibration(truth, found))
        )
    click.echo(tables.markdown(table))
    for name, found in (("test memes", predictions[: len(memes)]), (harmless.name, predictions[len(memes) :])):
        flagged, refused = sum(not p.error and p.label for p in found), sum(bool(p.error) for p in found)
        click.echo(f"\n{name}, with captions read: of {len(found)}, {flagged} are flagged and {refused} refused.")
    harmless_rows = [found for found in read[len(memes) :] if found]
    click.echo(f"Logistic regression flags {np.sum(linear(first_views(harmless_rows)) >= 0.5)} of {harmless.name}.")


def first_views(memes):
    return np.array([np.concatenate([meme.first_view["image"], meme.first_view["text"]]) for meme in memes])


@main.command()
@click.argument("bundle", type=FOLDER)
@click.argument("memes", type=FOLDER)
@click.option("--prevalence", "share", default=0.01, show_default=True)
@click.option("--uploads", default=1_000_000, show_default=True)
def prevalence(bundle, memes, share, uploads):
    """Compare the precision that `eval --prevalence` gives with a direct count on a resampled mix."""
    manifest, random = Manifest(memes), np.random.default_rng(0)
    with Classifier(bundle) as classifier:
        report = evaluate(classifier, manifest, prevalence=share)
        scores = np.array([0 if found.error else found.score for found in classifier.predict_many(manifest.pairs())])
    truth, count = manifest.truth(), round(share * uploads)
    hateful, others = random.choice(scores[truth], count), random.choice(scores[~truth], uploads - count)
    table = [
        ("threshold", "precision by eval", "95% interval", "by count", "false flags per 1,000 by eval", "by count")
    ]
    for row in report.thresholds:
        hits, false_flags = np.sum(hateful >= row.threshold), np.sum(others >= row.threshold)
        if hits + false_flags:
            found, interval = row.traffic, tables.percent_range(row.traffic.intervals["precision"])
            precision = f"{found.precision:.2%}", interval, f"{hits / (hits + false_flags):.2%}"
            per_1000 = f"{found.false_flags_per_1000:.1f}", f"{1000 * false_flags / uploads:.1f}"
            table.append((f"{row.threshold:g}", *precision, *per_1000))
    click.echo(tables.markdown(table))


if __name__ == "__main__":
    main()
