import json
from dataclasses import replace

import onnx
import pytest

from hcedge import Classifier, HcedgeError, Manifest
from hcedge.bundle.index import Bundle
from hcedge.inputs import images
from hcedge_export import check_parity, export, train
from hcedge_export.bundling import index
from hcedge_export.bundling import variants as attempting
from hcedge_export.bundling.selection import select_memes
from hcedge_export.quantize import cross
from tests.upstream import Upstream

CPU_INT8 = ("--target", "cpu", "--precision", "int8")


def variants(folder):
    return {variant.name: variant for variant in Bundle.read(folder).variants}


def test_every_graph_is_valid_onnx(bundle):
    graphs = list(bundle.rglob("*.onnx"))
    assert (
        len(graphs) == 2 * len(variants(bundle)) + 1 + 2
    )  # the towers, the shared head, and the CUDA provider's towers
    for path in graphs:
        onnx.checker.check_model(path, full_check=True)


def test_parity_repeats_the_figures_in_the_bundle(bundle, manifest, tiny):
    report = check_parity(Classifier(bundle, "cpu"), manifest, tiny / "model")
    recorded = variants(bundle)["cpu-int8"].parity
    assert report.passed
    assert report.parity.measures["mean_difference"].value == pytest.approx(
        recorded.measures["mean_difference"].value, rel=0.01
    )
    assert 0.999 < report.parity.feature_cosines["image"] < 1


def test_a_model_runs_as_the_reference(cli, tiny, manifest, reference_scores):
    result = cli("predict", tiny / "model", manifest.path)
    assert [json.loads(line)["score"] for line in result.stdout.splitlines()] == pytest.approx(reference_scores)
    assert [json.loads(line)["text"] for line in result.stdout.splitlines()] == [meme.caption for meme in manifest]
    assert json.loads(cli("eval", tiny / "model", manifest.path, "--json").stdout)["variant"] == "pytorch-reference"


def test_the_gate_sees_no_calibration_image_and_prefers_unseen_ones(model, training_manifest, tmp_path):
    preprocessor, data = model.preprocessor(), Manifest(training_manifest)

    def hashes(memes):
        return {images.content_hash(meme.image, preprocessor.limits) for meme in memes}

    seen = frozenset(hashes(list(data)[:250]))
    model = replace(model, trained_on=seen)
    selection = select_memes(data, None, model, preprocessor, tmp_path)
    assert (len(selection.check), len(selection.calibration), selection.checked_on) == (150, 250, "memes")
    assert not hashes(selection.check) & (seen | hashes(selection.calibration))
    same = select_memes(data, data, model, preprocessor, tmp_path)
    assert (same.calibration, same.checked_on) == ([], "training memes")


def test_damaging_layers_return_to_float(cli, tiny, training_manifest, tmp_path, monkeypatch):
    def spoil(*arguments, original=attempting.quantize_tower):
        (tower,) = original(*arguments)
        first = tower.blocks[0]
        if tower.name == "image":
            return [tower]
        coarse = replace(first.attention_output, step=100 * first.attention_output.step)
        return [replace(tower, blocks=(replace(first, attention_output=coarse), *tower.blocks[1:]))]

    monkeypatch.setattr(attempting, "quantize_tower", spoil)
    result = cli("export", tiny / "model", "-o", tmp_path / "bundle", "--data", training_manifest, *CPU_INT8)
    assert variants(tmp_path / "bundle")["cpu-int8"].float_layers == ("text.0.attention_output",)
    assert "In float in cpu-int8: text.0.attention_output" in result.stdout


def test_a_failing_variant_is_never_shipped(cli, tiny, training_manifest, tmp_path):
    command = ("export", tiny / "model", "--data", training_manifest, "--tolerance", "int8.mean_difference=1e-7")
    result = cli(*command, "-o", tmp_path / "some", "--target", "cpu", status=1)
    assert "cpu-int8 failed the gate and is left out: mean_difference is" in result.stdout
    assert list(variants(tmp_path / "some")) == ["cpu-fp32"]
    assert not (tmp_path / "some" / "cpu-int8").exists()
    assert "no bundle was written" in cli(*command, "-o", tmp_path / "none", *CPU_INT8, status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["some"]


def test_int8_needs_enough_memes(cli, tiny, memes, write_manifest, tmp_path):
    command = ("export", tiny / "model", "-o", tmp_path / "bundle")
    assert "--data" in cli(*command, *CPU_INT8, status=2).stderr
    few = write_manifest([replace(meme, label=None) for meme in memes[:60]])
    assert "inconclusive" in cli(*command, "--data", few, *CPU_INT8, status=1).stderr
    assert "inconclusive" in cli(*command, "--data", few, "--target", "cpu").stderr
    assert list(variants(tmp_path / "bundle")) == ["cpu-fp32"]


def test_an_interrupted_export_leaves_the_earlier_bundle_whole(model, bundle_copy, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = Bundle.read(bundle_copy)
    monkeypatch.setattr(index, "model_card", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(model, bundle_copy, precisions=["fp32"], overwrite=True)
    before.verify(bundle_copy)
    assert (Bundle.read(bundle_copy), list(bundle_copy.parent.iterdir())) == (before, [bundle_copy])


def test_only_a_bundle_is_replaced_and_only_on_request(model, bundle_copy):
    with pytest.raises(HcedgeError, match="--overwrite"):
        export(model, bundle_copy)
    with pytest.raises(HcedgeError, match="will not replace"):
        export(model, bundle_copy.parent, overwrite=True)
    export(model, bundle_copy, precisions=["fp32"], overwrite=True)
    assert list(variants(bundle_copy)) == ["cpu-fp32"]


def test_the_demo_runs_and_says_what_it_is_not(cli, tiny, tmp_path):
    result = cli("demo", tmp_path / "demo", "--backbone", tiny / "clip")
    output = result.stdout
    assert (result.stderr.count("Running ") <= 2, "Warning" in result.stderr) == (True, False), result.stderr
    assert not (tmp_path / "demo" / "cache").exists()  # It would be deleted with the folder of a stopped run.
    assert all(text in output for text in ("no hate detector", "cpu-int8", " ms", "hcedge train"))
    assert "no hate detector" in (tmp_path / "demo" / "bundle" / "README.md").read_text()


@pytest.mark.parametrize("fusion", ["cross", "cross_nd"])
def test_a_large_cross_head_gets_an_int8_form(tiny, training_manifest, manifest, tmp_path, monkeypatch, fusion):
    monkeypatch.setattr(cross, "LARGE_HEAD_WEIGHTS", 1000)
    monkeypatch.setattr(cross, "_COLUMNS_AT_ONCE", 100)
    train(training_manifest, tmp_path / "model", backbone=str(tiny / "clip"), fusion=fusion, dim=16)
    result = export(
        tmp_path / "model", tmp_path / "bundle", data=training_manifest, check=manifest, precisions=["int8"]
    )
    assert (result.problems, (tmp_path / "bundle" / "head.onnx").exists()) == ([], False)
    for name, operator in (("cpu-int8", "MatMulIntegerToFloat"), ("nvidia-int8", "DequantizeLinear")):
        assert operator in [node.op_type for node in onnx.load(tmp_path / "bundle" / name / "head.onnx").graph.node]


def test_a_retrained_head_reuses_the_towers_and_faces_the_gate(cli, tiny, training_manifest, manifest, tmp_path):
    train(training_manifest, tmp_path / "model", backbone=str(tiny / "clip"), dim=16, seed=1)
    command = ("export", tmp_path / "model", "--reuse", tiny / "bundle", "-o", tmp_path / "bundle")
    assert "needs --check" in cli(*command, status=2).stderr
    strict = ("--check", manifest.path, "--tolerance", "int8.mean_difference=1e-7", *CPU_INT8)
    assert "failed the gate" in cli(*command, *strict, status=1).stderr
    cli(*command, "--check", manifest.path)
    new, earlier = variants(tmp_path / "bundle"), variants(tiny / "bundle")
    assert {
        name: [(v.graphs[name].onnx, v.graphs[name].weights) for name in ("image", "text")] for name, v in new.items()
    } == {
        name: [(v.graphs[name].onnx, v.graphs[name].weights) for name in ("image", "text")]
        for name, v in earlier.items()
    }
    assert check_parity(tmp_path / "bundle", manifest, tmp_path / "model").passed


def test_towers_of_another_backbone_are_not_reused(bundle, manifest, tmp_path):
    with pytest.raises(HcedgeError, match="other towers"):
        export(Upstream().save(tmp_path / "model.ckpt"), tmp_path / "bundle", check=manifest, reuse=bundle)
