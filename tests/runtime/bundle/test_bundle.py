import hashlib
import json

import pytest

from hcedge import BundleError, Classifier


def edit_index(bundle, change):
    index = json.loads((bundle / "bundle.json").read_text())
    change(index)
    (bundle / "bundle.json").write_text(json.dumps(index))


def test_a_moved_bundle_works(bundle_copy, memes, reference_scores):
    result = Classifier(bundle_copy, "cpu", "fp32").predict(memes[0].image, memes[0].caption)
    assert result.score == pytest.approx(reference_scores[0], abs=1e-4)


def test_a_bundle_holds_no_paths_ids_or_captions(bundle, tiny, memes):
    for path in filter(lambda path: path.is_file(), bundle.rglob("*")):
        data = path.read_bytes()
        assert not [text for text in (tiny.name + "/", "train-1", "test-1", memes[0].caption) if text.encode() in data]


@pytest.mark.parametrize("name", ["tokenizer.json", "head.onnx", "cpu-int8/text.onnx.data"])
def test_a_damaged_or_missing_file_is_named(bundle_copy, name):
    data = bytearray((bundle_copy / name).read_bytes())
    data[len(data) // 2] ^= 1
    (bundle_copy / name).write_bytes(data)
    with pytest.raises(BundleError, match=f"{name} is damaged"):
        Classifier(bundle_copy, "cpu")
    (bundle_copy / name).unlink()
    with pytest.raises(BundleError, match=f"{name} is missing"):
        Classifier(bundle_copy, "cpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index: index.update(format_version=99), "format 99.*upgrade hcedge"),
        (lambda index: index.pop("outputs"), "damaged.*outputs"),
        (lambda index: index["outputs"][0].update(threshold=50), "damaged.*threshold"),
        (lambda index: index["tokenizer"].update(path="../tokenizer.json"), "damaged.*tokenizer.path"),
        (lambda index: index["tokenizer"].update(path="/tokenizer.json"), "damaged.*tokenizer.path"),
    ],
)
def test_a_wrong_index_is_refused(bundle_copy, change, cause):
    edit_index(bundle_copy, change)
    with pytest.raises(BundleError, match=cause):
        Classifier(bundle_copy)


def test_other_folders_are_told_apart(tiny, tmp_path):
    with pytest.raises(BundleError, match="hcedge export"):
        Classifier(tiny / "model")
    with pytest.raises(BundleError, match="not a bundle folder"):
        Classifier(tmp_path)


@pytest.mark.parametrize("location", [b"../head.onnx.d", b"/tmp/elsewhere", b"other.onnx.dat"])
def test_a_graph_can_read_only_its_own_weights(bundle_copy, location):
    graph = (bundle_copy / "head.onnx").read_bytes().replace(b"head.onnx.data", location, 1)
    (bundle_copy / "head.onnx").write_bytes(graph)

    def resign(index):
        for variant in index["variants"]:
            variant["graphs"]["head"]["onnx"]["sha256"] = hashlib.sha256(graph).hexdigest()

    edit_index(bundle_copy, resign)
    with pytest.raises(BundleError, match="not its weights file"):
        Classifier(bundle_copy, "cpu")


def test_a_link_out_of_the_bundle_is_refused(bundle_copy, tmp_path):
    (bundle_copy / "head.onnx.data").rename(tmp_path / "outside")
    (bundle_copy / "head.onnx.data").symlink_to(tmp_path / "outside")
    with pytest.raises(BundleError, match="link out of the bundle"):
        Classifier(bundle_copy, "cpu")
