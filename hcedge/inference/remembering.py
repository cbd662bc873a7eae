"""Remembering a whole list of moderators' decisions, from a manifest or from another backbone's export."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from hcedge.errors import InferenceError, InputError, ManifestError
from hcedge.host.progress import log, printable, progress
from hcedge.inference.classifier import Classifier
from hcedge.inference.known import decide
from hcedge.inference.known.exchange import import_entries, read_export
from hcedge.inference.known.record import Entry
from hcedge.inference.score_table import Failure, infer_memes
from hcedge.inputs import captions, images
from hcedge.inputs.limits import Limits
from hcedge.manifests import Manifest
from hcedge.manifests.sources import MemeList, list_memes
from hcedge.manifests.tables import column_key

# A row with one of these sets of columns was written by `hcedge predict`, in one of its formats.
_RESULT_COLUMNS = ({"score", "model"}, {"score", "views"}, {"proba"})
_CONFLICTS_SHOWN = 10


@dataclass
class Remembered:
    """How many memes were blocked and allowed, and which could not be read."""

    blocked: int = 0
    allowed: int = 0
    failures: list[Failure] = field(default_factory=list)

    def count(self, label: int) -> None:
        self.blocked, self.allowed = self.blocked + label, self.allowed + 1 - label


def remember(
    classifier: Classifier,
    memes: str | os.PathLike[str] | MemeList,
    label: int | None = None,
    *,
    moderator: str | None = None,
    reason: str | None = None,
) -> Remembered:
    """Record each meme's label, or `label` for all of them, in the classifier's file of known memes.

    A row's own `moderator` and `reason` come before those given here. Every label is checked before anything is
    written. Rows are written as the work goes on, and running it again leaves each of them in force only once.
    """
    known, outcome = classifier.require_known(), Remembered()
    listed = list_memes(Path(memes)) if isinstance(memes, str | os.PathLike) else memes
    labels = [label] * len(listed) if label is not None else _labels(listed, classifier.preprocessor.limits)
    written, is_mixed = set[str](), len(set(labels)) > 1
    for (meme, inference), decided in zip(infer_memes(classifier, listed, len(labels)), labels, strict=True):
        own = {column_key(name): str(value) for name, value in meme.fields.items() if value not in (None, "")}
        notes = {"moderator": own.get("moderator", moderator), "reason": own.get("reason", reason)}
        source = None if isinstance(meme.image, bytes) else str(meme.image)
        try:
            query = classifier.query(inference)
            event, evidence = decide(query, decided, meme.id, **notes, source=source)
        except (InputError, InferenceError) as error:
            outcome.failures.append(Failure(meme.id, str(error)))
            continue
        if is_mixed and (earlier := known.find(query)) and earlier.label != decided and earlier.id in written:
            copy, original = printable(event.id), printable(earlier.id)
            log.warning("%s is a copy of %s with the opposite label. The later row, %s, wins", copy, original, copy)
        known.remember([(event, evidence)])
        written.add(event.id)
        outcome.count(decided)
    return outcome


def move_known(
    classifier: Classifier,
    export: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    known: str | os.PathLike[str],
) -> Remembered:
    """Fill the file `known` for this classifier's backbone, from an export and the folder that holds its images.

    An image is found by its hash, whatever it is called. One from format 1, which has no hash, is found by its id.
    """
    paths = progress([path for path in Path(folder).rglob("*") if path.is_file()], "Hashing", unit="file")
    files = {_file_hash(path, classifier.preprocessor.limits): path for path in paths}
    outcome = Remembered()

    def entries() -> Iterator[Entry]:
        for event, evidence in progress(read_export(export)[1], "Remembering"):
            if evidence is None:
                yield event, None
                continue
            try:
                image = files.get(event.file_hash) if event.file_hash else Path(folder, event.id)
                if image is None:
                    raise InputError(f"no file in {folder} has this meme's hash", code="missing_file")
                new, evidence = decide(classifier.query(classifier.submit(image, event.caption).result()), event.label)
            except (InputError, InferenceError) as error:
                outcome.failures.append(Failure(event.id, str(error)))
                continue
            outcome.count(event.label)
            yield replace(event, file_hash=new.file_hash, pdq=new.pdq, lettering=new.lettering, meme=new.meme), evidence

    import_entries(classifier.space, entries(), export, known)
    return outcome


def _labels(memes: MemeList, limits: Limits) -> list[int]:
    if not isinstance(memes, Manifest) or all(meme.label is None for meme in memes):
        raise ManifestError("the memes have no labels: pass --label 1 to block them all, or --label 0 to allow them")
    if column_key(memes.columns.label or "label") == "label":
        for meme in memes:
            if any(columns <= set(map(column_key, meme.fields)) for columns in _RESULT_COLUMNS):
                raise ManifestError(
                    f"{memes.where(meme)} is a result of `hcedge predict`, so its label is only the model's",
                    remedy="Put the moderators' labels in a column of their own, and name it with --label-column",
                )
    labels = [int(hateful) for hateful in memes.truth()]
    _refuse_conflicts(memes, labels, limits)
    return labels


def _refuse_conflicts(memes: Manifest, labels: Sequence[int], limits: Limits) -> None:
    """Rows are about one meme if they have the same file, under any name, and the same caption."""
    rows: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    places = []
    for row, (meme, label) in enumerate(zip(memes, labels, strict=True)):
        places.append(f"line {meme.line} (id {meme.id})")
        if file_hash := _file_hash(meme.image, limits):
            rows[file_hash, captions.clean(meme.caption or "", repair=True)].append((row, label))
    conflicts = [
        ", ".join(f"{places[row]} {'blocks' if label else 'allows'} it" for row, label in votes)
        for votes in rows.values()
        if len({label for _, label in votes}) > 1
    ]
    if conflicts:
        shown = printable("; ".join(conflicts[:_CONFLICTS_SHOWN]))
        more = f" (and {len(conflicts) - _CONFLICTS_SHOWN} more memes)" if len(conflicts) > _CONFLICTS_SHOWN else ""
        raise ManifestError(
            f"rows of {memes.path} disagree about the same meme: {shown}{more}",
            remedy="Nothing was remembered. Keep one label for each meme",
        )


def _file_hash(image: Path | bytes, limits: Limits) -> str | None:
    with suppress(InputError):  # Scoring the file reports the cause.
        return sha256(images.read_file(image, limits)).hexdigest()
    return None
