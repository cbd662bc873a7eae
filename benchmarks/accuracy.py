"""Compare each fusion under both recipes with logistic regression, and with always giving the majority's answer.

    python benchmarks/accuracy.py DATA/harm-c DATA/propaganda
    python benchmarks/accuracy.py DATA/harm-c --training-memes 300 --fusion align --recipe default

Each folder holds train.jsonl, dev.jsonl and test.jsonl. Every choice is made on train and dev, and test only reports.
Figures are means and standard deviations over the seeds, in points.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import get_args

import click
import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hcedge import Manifest
from hcedge.bundle.settings import Output
from hcedge.evaluation.figures import LabelledScores
from hcedge.evaluation.thresholds import OperatingPoint
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests.targets import discover_outputs
from hcedge.reports import tables
from hcedge_export.model.backbone import load_backbone
from hcedge_export.model.head import Fusion
from hcedge_export.training.dataset import load_dataset
from hcedge_export.training.fitting import Recipe, fit_head
from hcedge_export.training.labels import read_labelled
from hcedge_export.training.train import head_shape, operating_point, recipe_preprocessing, score_rows

FOLDS = 3


def load(folder, backbone, recipe, cache):
    """Return the outputs and the rows of train, dev and test, with the preprocessing that this recipe uses."""
    train, dev, test = (Manifest(folder / f"{split}.jsonl") for split in ("train", "dev", "test"))
    outputs = discover_outputs([train])
    preprocessor = Preprocessor(recipe_preprocessing(backbone, recipe), backbone.tokenizer)
    labelled = [read_labelled(manifest.path.stem, [manifest], outputs) for manifest in (train, dev, test)]
    first, second = (
        load_dataset(labelled[0], held, outputs, {}, backbone, preprocessor, cache) for held in labelled[1:]
    )
    if first.failures or second.failures:
        raise click.ClickException(f"some memes could not be read: {first.failures + second.failures}")
    return outputs, [first.rows(held_out=False).first_views(), first.rows(held_out=True), second.rows(held_out=True)]


def drawn(splits, count, seed):
    """Keep `count` training memes, or all if that is None. Every model of one seed gets the same memes."""
    train, *others = splits
    if count is None:
        return splits
    kept = np.random.default_rng(seed).permutation(len(train.truth))[:count]
    columns = {name: getattr(train, name)[kept] for name in ("image", "text", "counts", "truth", "weights")}
    return [replace(train, **columns), *others]


def head_figures(backbone, outputs, splits, fusion, recipe, seed):
    train, dev, test = splits
    head = fit_head(head_shape(backbone, fusion, len(outputs)), train, dev, seed, recipe)
    threshold = score_rows(head, dev, outputs, operating_point(None, outputs, recipe)).outputs[0].threshold
    return score_rows(head, test, outputs, OperatingPoint("fixed", threshold)).summary()


def regression(outputs, splits):
    """Fit both towers' features side by side, with each label's penalty chosen by cross-validation on train."""
    (x, y), (dev_x, dev_y), (test_x, test_y) = (
        (np.hstack([rows.image, rows.text]), rows.truth.bool().numpy()) for rows in (s.first_views() for s in splits)
    )

    def scores(labels):
        if labels.sum() < FOLDS:
            return np.full(len(dev_x) + len(test_x), labels.mean())
        settings = {"cv": FOLDS, "scoring": "neg_log_loss", "max_iter": 1000, "use_legacy_attributes": False}
        model = make_pipeline(
            StandardScaler(), LogisticRegressionCV(Cs=np.logspace(-4, -1, 7), l1_ratios=[0], **settings)
        )
        return model.fit(x, labels).predict_proba(np.vstack([dev_x, test_x]))[:, 1]

    dev_scores, test_scores = np.split(np.column_stack([scores(labels) for labels in y.T]), [len(dev_x)])
    threshold = operating_point(None, outputs, "default").choose(dev_y, dev_scores)
    return LabelledScores.of(tuple(Output(output.name, threshold) for output in outputs), test_y, test_scores)


def majority(outputs, splits):
    train, _, test = splits
    answers = (train.truth.mean(dim=0) > 0.5).float().expand_as(test.truth)
    return LabelledScores.of(outputs, test.truth.bool().numpy(), answers.numpy())


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--backbone", default="ViT-B-32", show_default=True)
@click.option("--fusion", "fusions", multiple=True, default=get_args(Fusion), type=click.Choice(get_args(Fusion)))
@click.option("--recipe", "recipes", multiple=True, default=get_args(Recipe), type=click.Choice(get_args(Recipe)))
@click.option("--training-memes", type=click.IntRange(1), help="Train on this many, drawn afresh for each seed.")
@click.option("--seeds", default=5, show_default=True)
@click.option("--cache", type=click.Path(path_type=Path), help="The folder of the feature cache.")
def main(folders, backbone, fusions, recipes, training_memes, seeds, cache):
    backbone = load_backbone(backbone)
    for folder in folders:
        runs = defaultdict(list)
        for recipe in recipes:
            outputs, splits = load(folder, backbone, recipe, cache)
            for seed in range(seeds):
                sample = drawn(splits, training_memes, seed)
                for fusion in fusions:
                    runs[fusion, recipe].append(head_figures(backbone, outputs, sample, fusion, recipe, seed))
                if seed == 0 or training_memes:  # The regression has no randomness of its own.
                    runs["logistic regression", f"{recipe}'s inputs"].append(regression(outputs, sample).summary())
        runs["always the majority", ""].append(majority(outputs, splits).summary())
        names = ("auroc", "weighted_f1", "accuracy") if len(outputs) == 1 else ("auroc", "micro_f1", "macro_f1")
        table = [("model", "recipe", *names)]
        for row, results in runs.items():
            points = 100 * np.array([[result[name] for result in results] for name in names])
            table.append(
                (*row, *(f"{p.mean():.1f}" + (f" ± {p.std(ddof=1):.1f}" if len(p) > 1 else "") for p in points))
            )
        click.echo(f"{folder.name}, {backbone.spec}, {seeds} seeds\n\n{tables.markdown(table)}\n")


if __name__ == "__main__":
    main()
