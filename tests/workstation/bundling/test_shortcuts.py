"""A shortcut in preprocessing ships only if the gate has exercised it and passed it."""

import json

import torch
from PIL import JpegImagePlugin

from hcedge.bundle.index import Bundle
from hcedge.inputs import resizing
from hcedge_export import export


def shortcuts(folder):
    return {variant.name: (variant.fast_resize, variant.reduced_decoding) for variant in Bundle.read(folder).variants}


def test_sound_shortcuts_ship_where_the_precision_has_room_for_them(bundle):
    found = shortcuts(bundle)
    assert (found["cpu-fp32"], found["nvidia-fp16"], found["cpu-int8"]) == ((False, False), (True, False), (True, True))


def test_harmful_reduced_decoding_is_caught_though_no_gate_meme_is_a_large_jpeg(
    model, bundle, manifest, tmp_path, monkeypatch
):
    draft = JpegImagePlugin.JpegImageFile.draft

    def losing_colour(image, mode, size):
        return draft(image, "L" if min(size) < min(image.size) else mode, size)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "draft", losing_colour)
    export(model, tmp_path / "new", reuse=bundle, check=manifest, targets=["cpu"], precisions=["int8"])
    assert shortcuts(tmp_path / "new") == {"cpu-int8": (True, False)}


def test_fp16_drops_a_resize_that_misses_its_gate(model, bundle, manifest, tmp_path, monkeypatch):
    squash = resizing.squash
    monkeypatch.setattr(resizing, "squash", lambda frame, size, fast: squash(frame, size) // (2 if fast else 1))
    export(model, tmp_path / "new", reuse=bundle, check=manifest, precisions=["fp16"])
    assert shortcuts(tmp_path / "new") == {"nvidia-fp16": (False, False)}
    assert all(Bundle.read(tmp_path / "new").variants[0].graphs[tower].cuda for tower in ("image", "text"))


def test_generated_probes_vouch_for_no_shortcut(cli, tiny, tmp_path):
    threads = torch.get_num_threads()
    cli("export", tiny / "model", "-o", tmp_path / "new", "--precision", "fp16", "--threads", 1)
    assert torch.get_num_threads() == threads
    assert shortcuts(tmp_path / "new") == {"nvidia-fp16": (False, False)}
    assert json.loads((tmp_path / "new" / "bundle.json").read_text())["baseline"] is None
