"""A file of known memes that release 0.2.0's own code wrote."""

import json
import os
import shutil

import pytest
from PIL import Image

from hcedge import Classifier
from hcedge.inference.known import export_known, import_known

WRITE = """
import json, sys
from hcedge import Classifier

classifier = Classifier("written/bundle", "cpu", "fp32", 1, known=sys.argv[1])
decisions, uploads = json.loads(sys.argv[2])
for number, (image, caption, label) in enumerate(decisions):
    classifier.remember(image, caption, label=label, id=number)
classifier.forget(0)
print(json.dumps([classifier.predict(*upload).to_dict() for upload in uploads]))
"""


@pytest.fixture(scope="module")
def written(release_2, memes, tmp_path_factory):
    """The file, some uploads, and the answers that its own release gave for them."""
    folder = tmp_path_factory.mktemp("format1")
    uploads = [(str(meme.image), meme.caption) for meme in memes[:12]]
    decisions = [(*upload, number % 2) for number, upload in enumerate(uploads[::2])]
    for number, (image, caption, _) in enumerate(decisions):
        Image.open(image).convert("L").save(folder / f"{number}.jpg")
        uploads.append((str(folder / f"{number}.jpg"), caption.upper()))
    return (
        folder / "known",
        uploads,
        json.loads(release_2.run(WRITE, folder / "known", json.dumps([decisions, uploads]))),
    )


def check_answers(classifier, uploads, answers):
    assert {answer.get("match", {}).get("label") for answer in answers} == {0, 1, None}
    for upload, answer in zip(uploads, answers, strict=True):
        result = classifier.predict(*upload).to_dict()
        assert result["label"] == answer["label"]
        assert result.get("match", {}) == pytest.approx(answer.get("match", {}), abs=1e-3)


@pytest.fixture
def open_classifier(release_2):
    return lambda path: Classifier(release_2.written / "bundle", "cpu", "fp32", 1, known=path)


@pytest.mark.parametrize("writable", [True, False])
def test_it_gives_its_answers_and_is_not_changed_by_scoring(open_classifier, written, tmp_path, monkeypatch, writable):
    path, *expected = written
    classifier = open_classifier(shutil.copy(path, tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: writable)
    check_answers(classifier, *expected)
    assert classifier.known.path.read_bytes() == path.read_bytes()


def test_it_stays_whole_through_the_first_write_and_through_an_export(open_classifier, written, memes, tmp_path):
    path, *expected = written
    classifier = open_classifier(shutil.copy(path, tmp_path))
    before, digest = classifier.known.listing(), classifier.known.digest()
    assert [(event.id, event.label) for event in before] == [(str(number), number % 2) for number in range(1, 6)]
    export_known(classifier.known.path, tmp_path / "export")
    import_known(tmp_path / "export", tmp_path / "replica")
    classifier.remember(memes[-1].image, "something else", label=1, id="new")
    assert classifier.forget("new") == ["new"]
    assert classifier.known.listing(limit=5) == before
    for migrated in (classifier, open_classifier(tmp_path / "replica")):
        assert migrated.known.digest() == digest
        check_answers(migrated, *expected)
