"""A file of known memes that release 0.2.0's own code wrote."""

import json
import shutil

import pytest
from PIL import Image

from hcedge import Classifier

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


def test_it_gives_the_answers_of_the_release_that_wrote_it(release_2, written, tmp_path):
    path, *expected = written
    classifier = Classifier(release_2.written / "bundle", "cpu", "fp32", 1, known=shutil.copy(path, tmp_path))
    assert len(classifier.known) == 5
    check_answers(classifier, *expected)
