from hcedge import Classifier, Limits
from hcedge.evaluation.parity import compare


def test_a_row_that_only_the_variant_cannot_score_fails_the_gate(bundle, tiny, manifest, memes):
    longest = max(len(meme.caption) for meme in memes)
    assert compare(Classifier(bundle, "cpu", "fp32"), manifest, tiny / "reference.jsonl").report.passed
    strict = Classifier(bundle, "cpu", "fp32", limits=Limits(caption_characters=longest - 1))
    report = compare(strict, manifest, tiny / "reference.jsonl").report
    assert (report.passed, report.parity.status, report.parity.misses) == (False, "failed", ())
    assert {failure.id for failure in report.failures} == {meme.id for meme in memes if len(meme.caption) == longest}
