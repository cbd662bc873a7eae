"""CLIP against SigLIP 2 on Multi3Hate: trained on English, and tested on English, German and Hindi.

    python benchmarks/languages.py DATA/multi3hate

The folder holds en.jsonl, de.jsonl and hi.jsonl, with the same ids in each. The folds are made by id, so a meme is
never tested in one language after its translation was trained on. Each fold's head is fitted as by `train --dim 256`,
on English captions and labels, and is tested against each language's own labels in three ways: from the raw image
with OCR, with the true caption, and with an empty caption, which shows what the picture gives alone.

A figure is the mean of the folds' AUROC in points, with a 95% bootstrap interval over the memes. The interval of a
difference is paired. It covers the choice of test memes, and not the noise of training.
"""

import json
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split

from hcedge import Limits, Manifest
from hcedge.errors import UnreadTextError
from hcedge.evaluation.intervals import bootstrap
from hcedge.evaluation.metrics import auroc
from hcedge.host.machine import cache_folder
from hcedge.host.progress import progress
from hcedge.inputs import images
from hcedge.inputs.ocr import full_precision_reader
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.reports import tables
from hcedge_export.features.cache import open_cache
from hcedge_export.features.extraction import extract_features
from hcedge_export.model.backbone import MULTILINGUAL_BACKBONE, load_backbone
from hcedge_export.model.reference import default_preprocessing
from hcedge_export.ocr import find_scripts
from hcedge_export.training.fitting import fit_head
from hcedge_export.training.rows import Rows
from hcedge_export.training.train import head_shape

LANGUAGES = {"en": "English", "de": "German", "hi": "Hindi"}
SOURCES = ("read by OCR", "given", "empty")
FOLDS = 5
DIM = 256
VALIDATION_SHARE = 0.2


def read_captions(folder, memes, path):
    """What OCR reads in each meme, by image name. A meme whose text it refuses to read gets None."""
    names = [Path(meme.image).relative_to(folder).as_posix() for meme in memes]
    readings = json.loads(path.read_bytes()) if path.exists() else {}
    if missing := [name for name in names if name not in readings]:
        reader = full_precision_reader(None, find_scripts(["devanagari"]))
        for name in progress(missing, "OCR"):
            try:
                readings[name] = reader.read(images.frames(folder / name, Limits()), Limits())
            except UnreadTextError:
                readings[name] = None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(readings))
    return [readings[name] for name in names]


def features_by_case(backbone, cases):
    preprocessor = Preprocessor(default_preprocessing(backbone, find_views=True), backbone.tokenizer)
    with open_cache(None) as cache:
        examples = iter(
            extract_features([meme for memes in cases.values() for meme in memes], backbone, preprocessor, cache)
        )
    return {case: [next(examples).features for _ in memes] for case, memes in cases.items()}


def held_out_logits(backbone, features, truth, fold):
    """For each case, every meme's logit from the head of the fold that left it out."""

    def rows(case, indices):
        return Rows.of([features[case][index] for index in indices], truth[case[0]][indices, None])

    logits, english = {case: np.zeros(len(fold)) for case in features}, ("en", "given")
    for number in range(FOLDS):
        test, rest = np.flatnonzero(fold == number), np.flatnonzero(fold != number)
        train, validation = train_test_split(
            rest, test_size=VALIDATION_SHARE, stratify=truth["en"][rest], random_state=0
        )
        head = fit_head(head_shape(backbone, "align", 1, DIM), rows(english, train), rows(english, validation), number)
        for case in features:
            logits[case][test] = rows(case, test).served_logits(head)[:, 0]
    return logits


def compare(truth, fold, first, second):
    """The table's cells for two backbones' logits, and for their difference."""

    def figures(memes):
        parts = [memes[fold[memes] == number] for number in range(FOLDS)]
        a, b = (100 * np.mean([auroc(truth[part], logits[part]) for part in parts]) for logits in (first, second))
        return {"first": a, "second": b, "difference": b - a}

    intervals = bootstrap(figures, len(truth))
    return [
        "{:.1f} ({:.1f} to {:.1f})".format(value, *intervals[name])
        for name, value in figures(np.arange(len(truth))).items()
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--backbones", nargs=2, default=("ViT-B-32", MULTILINGUAL_BACKBONE), show_default=True)
@click.option("--readings", type=click.Path(path_type=Path), help="A JSON file that keeps OCR's readings between runs.")
def main(folder, backbones, readings):
    cases, truth = {}, {}
    for language in LANGUAGES:
        memes = sorted(Manifest(folder / f"{language}.jsonl"), key=lambda meme: meme.id)
        read = read_captions(folder, memes, readings or cache_folder() / "multi3hate-readings.json")
        click.echo(
            f"{LANGUAGES[language]}: OCR refused {read.count(None)} of {len(memes)}, scored with an empty caption"
        )
        truth[language] = np.array([bool(meme.label) for meme in memes])
        for source, captions in zip(SOURCES, (read, [meme.caption for meme in memes], [""] * len(memes)), strict=True):
            cases[language, source] = [
                replace(meme, caption=text or "") for meme, text in zip(memes, captions, strict=True)
            ]
    if len({tuple(meme.id for meme in memes) for memes in cases.values()}) != 1:
        raise click.ClickException("The languages do not have the same ids.")

    fold = np.zeros(len(truth["en"]), int)
    for number, (_, test) in enumerate(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(fold, truth["en"])):
        fold[test] = number
    results = []
    for backbone in map(load_backbone, backbones):
        results.append(held_out_logits(backbone, features_by_case(backbone, cases), truth, fold))
    table = [("caption", "tested on", *backbones, "difference")]
    for source in SOURCES:
        for language, name in LANGUAGES.items():
            table.append((source, name, *compare(truth[language], fold, *(r[language, source] for r in results))))
    click.echo(tables.markdown(table))


if __name__ == "__main__":
    main()
