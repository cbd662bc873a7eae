"""Further recognisers: finding them, and reading with them."""

import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import onnx
import pytest
import yaml

from hcedge.backends.ort import CpuBackend
from hcedge.bundle.ocr import RECOGNISER, OcrSettings, Script
from hcedge.errors import InferenceError, UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr import bundled_reader, check_programs, full_precision_reader, reader_version
from hcedge.inputs.ocr.stock import listed_alphabet, stock_path
from hcedge_export.errors import ExportError
from hcedge_export.ocr import OcrExport, find_scripts
from tests.lettering import ARABIC, RUSSIAN, foreign, lettered, require_tesseract

pytest.importorskip("rapidocr")


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A hub that has only the folders that a test puts in it, by repository."""
    folders = {}

    def download(repository, name):
        if repository not in folders:
            raise huggingface_hub.errors.LocalEntryNotFoundError(repository)
        return str(folders[repository] / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return folders


@pytest.fixture(scope="module")
def hebrew_model(tmp_path_factory):
    """A recogniser in PaddlePaddle's layout. It is the stock one with Hebrew letters in the places of a to z."""
    folder, model = tmp_path_factory.mktemp("hebrew"), onnx.load(stock_path(RECOGNISER))
    alphabet = listed_alphabet({entry.key: entry.value for entry in model.metadata_props})
    del model.metadata_props[:]
    onnx.save(model, folder / "inference.onnx")
    settings = {"PostProcess": {"character_dict": list(map(in_hebrew, alphabet))}}
    (folder / "inference.yml").write_text(yaml.dump(settings, Dumper=getattr(yaml, "CDumper", yaml.Dumper)))
    return folder


def in_hebrew(text):
    return "".join(chr(ord(letter) - ord("a") + ord("\u05d0")) if "a" <= letter <= "z" else letter for letter in text)


def blind(reader):
    """The reader with a first recogniser that gives only blanks, as it does on a script that it lacks."""

    def run(graph, images):
        return [output * (graph != RECOGNISER) for output in map(np.asarray, reader.run(graph, images))]

    return replace(reader, run=run)


def test_a_named_pp_ocr_recogniser_reads_what_the_first_cannot(hub, hebrew_model, tmp_path):
    hub["PaddlePaddle/arabic_PP-OCRv5_mobile_rec_onnx"] = hebrew_model
    export = OcrExport(find_scripts(["arabic"]), threads=1)
    assert export.settings.scripts == (Script("arabic", "pp-ocr"),)
    bundled = bundled_reader(CpuBackend(export.write_graphs(tmp_path, "cpu", "fp32"), 1), export.settings, None)
    image = lettered(((20, 20), "fresh cake"))
    for reader in (bundled, full_precision_reader(1, export.scripts)):
        assert reader.read([Frame(image)], Limits()) == "fresh cake"
        assert blind(reader).read([Frame(image)], Limits()) == in_hebrew("fresh cake")[::-1]
    assert reader_version(export.scripts) != reader_version()


@pytest.mark.parametrize("lines", [RUSSIAN, ARABIC])
def test_tesseract_stands_in_for_a_recogniser_that_cannot_be_downloaded(lines):
    require_tesseract("rus", "ara")
    reader = full_precision_reader(1, find_scripts(["cyrillic", "ara"]))
    assert reader.scripts == (Script("rus", "tesseract"), Script("ara", "tesseract"))
    assert reader.read([Frame(foreign(lines))], Limits()) == "\n".join(lines)


def test_the_wrong_script_reads_nothing():
    require_tesseract("rus")
    with pytest.raises(UnreadTextError):
        full_precision_reader(1, find_scripts(["rus"])).read([Frame(foreign(ARABIC))], Limits())


def test_only_unread_lines_need_tesseract(monkeypatch):
    require_tesseract("rus")
    reader = full_precision_reader(1, find_scripts(["rus"]))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    check_programs(OcrSettings())
    with pytest.raises(InferenceError, match="apt install tesseract-ocr"):
        check_programs(OcrSettings(reader.scripts))
    assert reader.read([Frame(lettered(((20, 20), "fresh cake")))], Limits()) == "fresh cake"
    with pytest.raises(InferenceError, match="apt install tesseract-ocr"):
        reader.read([Frame(foreign(RUSSIAN))], Limits())


@pytest.mark.parametrize(("wanted", "message"), [("klingon", "no script 'klingon'"), ("gone.onnx", "no such file")])
def test_an_unknown_script_is_refused(wanted, message):
    with pytest.raises(ExportError, match=message):
        find_scripts([wanted])


def test_files_that_are_no_recognisers_are_refused(hebrew_model, tmp_path):
    (tmp_path / "a.traineddata").write_bytes(b"not a model")
    with pytest.raises(ExportError, match="Tesseract"):
        find_scripts([tmp_path / "a.traineddata"])
    model = shutil.copy(hebrew_model / "inference.onnx", tmp_path)
    with pytest.raises(ExportError, match="alphabet"):
        find_scripts([model])
    (tmp_path / "inference.yml").write_text("PostProcess: {character_dict: [a, b]}")
    with pytest.raises(ExportError, match="the 2 characters"):
        find_scripts([model])
