"""The accuracy table: each fusion under both recipes, logistic regression and the trivial baseline.

    python benchmarks/accuracy.py DATA/harm-c DATA/propaganda

Each folder holds train.jsonl, dev.jsonl and test.jsonl. Every choice is made on train and dev, and test only reports.
Figures are means and standard deviations over the seeds, in points.
"""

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
from hcedge_export.model.reference import default_preprocessing
from hcedge_export.model.tokenizer import clip_tokenizer
from hcedge_export.training.dataset import load_dataset, read_labelled
from hcedge_export.training.fitting import fit_head
from hcedge_export.training.train import head_shape, operating_point, score_rows


def load(folder, backbone):
    """The outputs, and the rows of train, dev and test."""
    train, dev, test = (Manifest(folder / f"{split}.jsonl") for split in ("train", "dev", "test"))
    outputs = discover_outputs([train])
    preprocessor = Preprocessor(default_preprocessing(backbone), clip_tokenizer())
    labelled = [read_labelled(manifest.path.stem, [manifest], outputs) for manifest in (train, dev, test)]
    first, second = (
        load_dataset(labelled[0], held, outputs, {}, backbone, preprocessor, None) for held in labelled[1:]
    )
    if first.failures or second.failures:
        raise click.ClickException(f"unreadable memes: {first.failures + second.failures}")
    return outputs, [first.rows(held_out=False), first.rows(held_out=True), second.rows(held_out=True)]


def head_figures(backbone, outputs, splits, fusion, recipe, seed):
    train, dev, test = (rows.first_views() for rows in splits) if recipe == "paper" else splits
    head = fit_head(head_shape(backbone, fusion, len(outputs)), train, dev, seed, recipe)
    threshold = score_rows(head, dev, outputs, operating_point(None, outputs, recipe)).outputs[0].threshold
    return score_rows(head, test, outputs, OperatingPoint("fixed", threshold)).summary()


def regression(outputs, splits):
    """On both towers' features side by side, with the penalty chosen by cross-validation on train."""
    (x, y), (dev_x, dev_y), (test_x, test_y) = (
        (np.hstack([rows.image, rows.text]), rows.truth.bool().numpy()) for rows in (s.first_views() for s in splits)
    )

    def scores(labels):
        if labels.sum() < 3:
            return np.full(len(dev_x) + len(test_x), labels.mean())
        settings = {"cv": 3, "scoring": "neg_log_loss", "max_iter": 1000, "use_legacy_attributes": False}
        model = make_pipeline(
            StandardScaler(), LogisticRegressionCV(Cs=np.logspace(-4, -1, 7), l1_ratios=[0], **settings)
        )
        return model.fit(x, labels).predict_proba(np.vstack([dev_x, test_x]))[:, 1]

    dev_scores, test_scores = np.split(np.column_stack([scores(labels) for labels in y.T]), [len(dev_x)])
    threshold = operating_point(None, outputs, "default").choose(dev_y, dev_scores)
    return LabelledScores(tuple(Output(output.name, threshold) for output in outputs), test_y, test_scores)


def trivial(outputs, splits):
    train, _, test = splits
    answers = (train.truth.mean(dim=0) > 0.5).float().expand_as(test.truth)
    return LabelledScores(outputs, test.truth.bool().numpy(), answers.numpy())


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--backbone", default="ViT-B-32", show_default=True)
@click.option("--fusion", "fusions", multiple=True, default=get_args(Fusion), type=click.Choice(get_args(Fusion)))
@click.option("--seeds", default=5, show_default=True)
def main(folders, backbone, fusions, seeds):
    backbone = load_backbone(backbone)
    for folder in folders:
        outputs, splits = load(folder, backbone)
        names = ("auroc", "weighted_f1", "accuracy") if len(outputs) == 1 else ("auroc", "micro_f1", "macro_f1")
        runs = {
            (fusion, recipe): [head_figures(backbone, outputs, splits, fusion, recipe, seed) for seed in range(seeds)]
            for fusion in fusions
            for recipe in ("default", "paper")
        }
        runs["logistic regression", ""] = [regression(outputs, splits).summary()]
        runs["always the majority", ""] = [trivial(outputs, splits).summary()]
        table = [("model", "recipe", *names)]
        for row, results in runs.items():
            points = 100 * np.array([[result[name] for result in results] for name in names])
            table.append(
                (*row, *(f"{p.mean():.1f}" + (f" ± {p.std(ddof=1):.1f}" if len(p) > 1 else "") for p in points))
            )
        click.echo(f"{folder.name}, {backbone.spec}, {seeds} seeds\n\n{tables.markdown(table)}\n")


if __name__ == "__main__":
    main()
