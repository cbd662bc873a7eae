"""Gating each variant's OCR: its words and final scores against those of the full-precision reader."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from hcedge.arrays import Array
from hcedge.backends import Backend
from hcedge.backends.ort import CpuBackend
from hcedge.backends.probes import probe_errors
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Precision
from hcedge.bundle.ocr import DETECTOR
from hcedge.bundle.parity import Parity, Tolerances
from hcedge.evaluation.gate import MIN_OCR_ROWS, describe_misses
from hcedge.evaluation.parity import check_reading
from hcedge.host.progress import log
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import ScoreTable, score_memes
from hcedge.inputs.preprocessing import Preprocessor
from hcedge.manifests import Meme
from hcedge_export.bundling.selection import Selection
from hcedge_export.bundling.specs import VariantSpec
from hcedge_export.errors import ExportError
from hcedge_export.ocr import OcrExport

_MEMES = 64
_PROBE_GROWTH = 1.5
_PROBE_ROOM = {"fp32": 1e-3, "fp16": 0.05, "int8": 0.05}


@dataclass(frozen=True)
class Reading:
    """The OCR graphs that were chosen for one variant."""

    precision: Precision
    graphs: Mapping[str, GraphFile]
    probes: Mapping[str, tuple[dict[str, str], float]]
    """For each graph, the names of its probe arrays and its limit on them."""
    parity: Parity | None
    passed: bool


@dataclass(frozen=True)
class OcrGate:
    folder: Path
    export: OcrExport
    reference: Predictor
    selection: Selection
    tolerances: Mapping[str, Tolerances]
    _written: dict[str, dict[str, GraphFile]] = field(default_factory=dict)

    def choose(
        self, spec: VariantSpec, preprocessor: Preprocessor, load: Callable[[Mapping[str, GraphFile]], Backend]
    ) -> Reading:
        """Try OCR at the variant's own precision, and then in FP32. `load` adds these graphs to the variant's others.

        If the gate's memes have too little text to judge a reader by, the variant gets the FP32 graphs.
        """
        own: Precision = "fp16" if spec.half else spec.precision
        if own != "fp32" and self._has_text:
            reading = self._attempt(spec, own, preprocessor, load)
            if reading.passed:
                return reading
            cause = describe_misses(reading.parity) if reading.parity else ""
            log.info("%s reads captions in FP32, because its %s OCR missed the gate. %s", spec.name, own, cause)
        return self._attempt(spec, "fp32", preprocessor, load)

    def recheck(self, spec: VariantSpec, chosen: Reading, preprocessor: Preprocessor, backend: Backend) -> Reading:
        """Judge the chosen graphs on another engine's backend, which holds them already and is closed afterwards."""
        return self._attempt(spec, chosen.precision, preprocessor, lambda _: backend)

    @cached_property
    def probe_arrays(self) -> dict[str, Array]:
        return {
            f"{graph}.{name}": array for graph, arrays in self.export.probes().items() for name, array in arrays.items()
        }

    @cached_property
    def files(self) -> list[Path]:
        return self.export.write_files(self.folder)

    def _attempt(
        self,
        spec: VariantSpec,
        precision: Precision,
        preprocessor: Preprocessor,
        load: Callable[[Mapping[str, GraphFile]], Backend],
    ) -> Reading:
        name = f"ocr-{spec.target}-{precision}"
        if name not in self._written:
            self._written[name] = self.export.write_graphs(self.folder / name, spec.target, precision)
        graphs = self._written[name]
        backend = load(graphs)
        models = {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in self.files}
        preprocessor = replace(preprocessor, backend=backend, bundled_ocr=self.export.settings, ocr_files=models)
        names = {
            graph: {tensor: f"{graph}.{tensor}" for tensor in file.signature.inputs | file.signature.outputs}
            for graph, file in graphs.items()
        }
        with Predictor(f"{spec.name} with OCR", preprocessor, backend, self.reference.outputs) as predictor:
            errors = probe_errors(backend, self.probe_arrays, names)
            if spec.target == "nvidia":
                self._check_padding(graphs, names, errors, _PROBE_ROOM[precision])
            truth = None if self.selection.truth is None else self.selection.truth[:_MEMES]
            tolerances = self.tolerances[f"{spec.precision}_ocr"]
            parity = (
                check_reading(predictor, self._memes, truth, self._expected, tolerances) if self._has_text else None
            )
        room = _PROBE_ROOM[precision]
        if parity is None or (parity.status == "inconclusive" and precision == "fp32"):
            passed = all(error <= room for error in errors.values())
        else:
            passed = parity.status == "passed"
        probes = {graph: (names[graph], _PROBE_GROWTH * error + room) for graph, error in errors.items()}
        return Reading(precision, graphs, probes, parity, passed)

    def _check_padding(
        self,
        graphs: Mapping[str, GraphFile],
        names: Mapping[str, Mapping[str, str]],
        errors: Mapping[str, float],
        room: float,
    ) -> None:
        """Pad each recogniser's probe to every width, as a GPU does at its start."""
        recognisers = {name: graph for name, graph in graphs.items() if name != DETECTOR}
        backend: Backend = CpuBackend(recognisers)
        with closing(backend):
            backend.max_batch = 1
            padded = probe_errors(backend, self.probe_arrays, {name: names[name] for name in recognisers})
        for name, error in padded.items():
            if not error <= _PROBE_GROWTH * errors[name] + room:
                raise ExportError(f"padding changes what {name} reads, so no GPU can run it: export with --target cpu")

    @cached_property
    def _memes(self) -> list[Meme]:
        return [replace(meme, caption=None) for meme in self.selection.check[:_MEMES]]

    @cached_property
    def _expected(self) -> ScoreTable:
        return score_memes(self.reference, self._memes, len(self._memes))

    @cached_property
    def _has_text(self) -> bool:
        if self.selection.checked_on == "generated probes" or len(self._memes) < MIN_OCR_ROWS:
            return False
        return sum(map(bool, self._expected.captions.values())) >= MIN_OCR_ROWS
