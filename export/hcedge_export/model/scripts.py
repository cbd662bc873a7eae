"""Finding the recognisers that `--ocr-script` names."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hcedge.backends.ort import open_session
from hcedge.bundle.ocr import Script
from hcedge.errors import InferenceError
from hcedge.host.progress import log
from hcedge.inputs.ocr.networks import SCRIPT_LINE_HEIGHT, STEP
from hcedge.inputs.ocr.stock import ScriptModel, listed_alphabet
from hcedge_export.errors import ExportError

# The scripts that PP-OCRv5 has a recogniser for. Each maps to the Tesseract language that stands in for it.
_PP_OCR_SCRIPTS = {
    "arabic": "ara",
    "cyrillic": "rus",
    "devanagari": "hin",
    "eslav": "rus",
    "korean": "kor",
    "ta": "tam",
    "te": "tel",
    "th": "tha",
}
_ALIASES = {"tamil": "ta", "telugu": "te", "thai": "th"}
_REPOSITORY = "PaddlePaddle/{}_PP-OCRv5_mobile_rec_onnx"
_MODEL_FILE, _SETTINGS_FILE = "inference.onnx", "inference.yml"


def find_scripts(names_or_files: Iterable[str | Path]) -> tuple[ScriptModel, ...]:
    """Each is a PP-OCR script's name, an installed Tesseract language, or an .onnx or .traineddata file."""
    models = tuple(dict.fromkeys(_find(str(wanted)) for wanted in names_or_files))
    if len({model.script.name for model in models}) < len(models):
        raise ExportError("two files given with --ocr-script have the same name: rename one of them")
    return models


def _find(wanted: str) -> ScriptModel:
    path = Path(wanted)
    if path.suffix in (".onnx", ".traineddata"):
        if not path.is_file():
            raise ExportError(f"cannot add the script {wanted}: there is no such file")
        stem = path.resolve().parent.name if path.name == _MODEL_FILE else path.stem
        return _pp_ocr(stem, path) if path.suffix == ".onnx" else _tesseract(path)
    name = _ALIASES.get(wanted.lower(), wanted.lower())
    if name in _PP_OCR_SCRIPTS and (downloaded := _download(name)):
        return _pp_ocr(name, downloaded)
    language = _PP_OCR_SCRIPTS.get(name, wanted)
    if installed := _installed_language(language):
        if name in _PP_OCR_SCRIPTS:
            log.warning("PP-OCR's %s recogniser cannot be downloaded, so Tesseract's `%s` reads it", name, language)
        return _tesseract(installed)
    install = f"install Tesseract's model with `apt install tesseract-ocr tesseract-ocr-{language}`"
    if name in _PP_OCR_SCRIPTS:
        raise ExportError(f"cannot download {_REPOSITORY.format(name)}. Give its {_MODEL_FILE} as a file, or {install}")
    raise ExportError(
        f"there is no script {wanted!r}. Name one of {', '.join(_PP_OCR_SCRIPTS)}, or give an .onnx or .traineddata "
        f"file. If it is a Tesseract language, {install}"
    )


def _download(name: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(_REPOSITORY.format(name), _SETTINGS_FILE)
        return Path(hf_hub_download(_REPOSITORY.format(name), _MODEL_FILE))
    except OSError:  # The hub's errors for a missing file, a refusal and a lost connection are all of this type.
        return None


def _pp_ocr(name: str, path: Path) -> ScriptModel:
    """RapidOCR's files hold their alphabet. PaddlePaddle's have it in a settings file beside them."""
    import yaml

    session, settings = open_session(path, 1), path.with_name(_SETTINGS_FILE)
    alphabet = listed_alphabet(session.get_modelmeta().custom_metadata_map)
    if not alphabet and settings.is_file():
        alphabet = yaml.load(settings.read_bytes(), yaml.BaseLoader).get("PostProcess", {}).get("character_dict", [])
    if not alphabet:
        raise ExportError(f"{path} does not list its alphabet: put the model's {_SETTINGS_FILE} beside it")
    _check_recogniser(path, session, len(alphabet))
    return ScriptModel(Script(_as_name(name), "pp-ocr"), path, tuple(alphabet))


def _check_recogniser(path: Path, session: Any, characters: int) -> None:
    steps = 8
    line = np.zeros((1, 3, SCRIPT_LINE_HEIGHT, steps * STEP), np.float32)
    try:
        shape = session.run(None, {session.get_inputs()[0].name: line})[0].shape
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ExportError(f"{path} is not a PP-OCR recogniser for lines of 48 pixels: {error}") from error
    if shape != (1, steps, characters + 2):
        raise ExportError(f"{path} is not a PP-OCR recogniser with the {characters} characters that are listed for it")


def _tesseract(path: Path) -> ScriptModel:
    from hcedge.inputs.ocr.tesseract import TesseractRecogniser

    try:
        TesseractRecogniser(path.read_bytes).check()
    except InferenceError as error:
        raise ExportError(f"{path} is not a model that Tesseract can load. {error}") from error
    return ScriptModel(Script(_as_name(path.stem), "tesseract"), path)


def _installed_language(language: str) -> Path | None:
    """Tesseract names the folder of its models, in quotes, on the first line of this listing."""
    if not (program := shutil.which("tesseract")):
        return None
    listing = subprocess.run([program, "--list-langs"], capture_output=True, text=True, check=False).stdout
    folder = re.search(r'"(.+)"', listing)
    return path if folder and (path := Path(folder[1], f"{language}.traineddata")).is_file() else None


def _as_name(stem: str) -> str:
    return re.sub(r"\W", "_", stem, flags=re.ASCII)
