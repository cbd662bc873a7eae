"""What goes on the review page, and in which order."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hcedge import Manifest, ManifestError, UnreadTextError
from hcedge.inference.prediction import FailedPrediction
from hcedge.manifests import Meme
from hcedge.reports import review as reviewing
from hcedge.reports.review import review
from hcedge.reports.review.ordering import order_uploads


def test_flags_come_first_and_then_failures_by_the_score_of_their_picture(fp32, memes):
    real = fp32.predict(memes[0].image, memes[0].caption)

    def unread(score):
        cause = UnreadTextError("the text is unread")
        cause.picture_score = score
        return FailedPrediction(cause)

    scored = [replace(real, score=score, label=int(score > 0.5)) for score in (0.9, 0.6, 0.45, 0.1)]
    expected = [*scored[:2], unread(0.4), unread(0.0), unread(None), *scored[2:]]
    shuffled = [(Meme(row, b"", None), SimpleNamespace(prediction=expected[row])) for row in (4, 6, 3, 1, 5, 2, 0)]
    assert [upload.meme.id for upload in order_uploads(shuffled, [None] * 7)] == list(range(7))


def test_wrong_labels_are_found_from_the_other_labels(fp32, memes, write_manifest, tmp_path):
    """These labels follow one word of the caption, of which the model's scores know nothing."""
    rows = [
        replace(meme, caption=["tea", "one more slice of cake"][row % 3 == 0], label=int(row % 3 == 0))
        for row, meme in enumerate(memes[:90])
    ]
    for row in (5, 30, 61):
        rows[row] = replace(rows[row], label=1 - rows[row].label)
    rows.append(replace(memes[90], label=None))
    uploads = review(fp32, write_manifest(rows), tmp_path / "review.html").uploads
    assert {upload.meme.id for upload in uploads[:3]} == {memes[row].id for row in (5, 30, 61)}
    assert (uploads[-1].meme.id, uploads[-1].doubt) == (memes[90].id, None)


def test_a_few_labels_are_judged_by_the_score(fp32, memes, reference_scores, write_manifest, tmp_path):
    uploads = review(fp32, write_manifest(memes[:8]), tmp_path / "review.html", top=5).uploads
    gaps = sorted(
        (abs(meme.label - score) for meme, score in zip(memes[:8], reference_scores, strict=False)), reverse=True
    )
    assert [upload.doubt for upload in uploads] == pytest.approx(gaps[:5], abs=1e-4)


def test_what_cannot_work_is_refused_before_scoring(fp32, manifest, memes, write_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(reviewing, "infer_memes", None)
    monkeypatch.setattr(reviewing, "MAX_UPLOADS", 100)
    for listed, cause in (
        (manifest, "--top 100"),
        ([Meme(1, b"bytes", "")], "Save them as files"),
        (Manifest(write_manifest([replace(memes[0], label="maybe")])), "line 1: the label 'maybe'"),
    ):
        with pytest.raises(ManifestError, match=cause):
            review(fp32, listed, tmp_path / "review.html")


def test_review_needs_neither_torch_nor_scikit_learn_and_exits_with_1_for_a_failure(bundle, memes, write_manifest):
    manifest = write_manifest([*memes[:44], replace(memes[44], image="gone.png")])
    program = (
        "import sys; sys.modules.update(torch=None, sklearn=None, scipy=None); from hcedge.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "review", bundle, manifest, "-o", manifest.with_name("review.html")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "45 of 45 uploads" in result.stdout, "gone.png" in result.stderr) == (1, True, True)
