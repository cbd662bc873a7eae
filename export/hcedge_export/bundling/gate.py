"""Running a variant's own files as a user would, and describing the variant for the bundle if it passes."""

import itertools
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from hcedge.arrays import Array
from hcedge.backends import Backend
from hcedge.backends.ort import CpuBackend
from hcedge.backends.probes import check_variant, probe_errors
from hcedge.backends.request import VARIANTS
from hcedge.bundle.files import File
from hcedge.bundle.graphs import Graph, GraphFile
from hcedge.bundle.index import Variant
from hcedge.bundle.parity import Tolerances
from hcedge.bundle.signatures import PROBE_ARRAYS
from hcedge.errors import DeviceError
from hcedge.evaluation.gate import describe_misses
from hcedge.evaluation.parity import ParityReport, check_against
from hcedge.host.progress import log
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import ScoreTable
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export.bundling.reading import OcrGate, Reading
from hcedge_export.bundling.selection import Selection
from hcedge_export.bundling.shortcuts import FAST_RESIZE_SCALE, REDUCED_DECODING_SCALE, LargeCopies
from hcedge_export.bundling.specs import VariantSpec
from hcedge_export.graphs.builder import weights_path
from hcedge_export.graphs.openvino import write_openvino_graph
from hcedge_export.model.reference import Model
from hcedge_export.quantize.cross import is_large_cross
from hcedge_export.towers.description import Tower
from hcedge_export.towers.forward import Sample

# A sound GPU rounds differently from this CPU, so its limit on the probes is this CPU's error times the growth, plus
# the room. An overflow or a collapse lands far outside that.
_PROBE_GROWTH = 1.5
_FEATURE_ROOM = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.05}
_SCORE_ROOM = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.15}


@dataclass(frozen=True)
class Candidate:
    """A variant whose towers and head are written, but which has not faced the gate yet."""

    spec: VariantSpec
    towers: Sequence[Tower]
    graphs: Mapping[str, GraphFile]
    float_layers: tuple[str, ...] = ()
    fp32_layers: tuple[str, ...] = ()
    cuda_graphs: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Attempt:
    """A variant's report, and its entry in the bundle if it passed."""

    report: ParityReport
    variant: Variant | None
    float_layers: tuple[str, ...]


@dataclass(frozen=True)
class Gate:
    """What every variant of one export is checked against."""

    folder: Path
    model: Model
    reference: Predictor
    selection: Selection
    sample: Sample
    """The calibration memes. If there are none, the gate's own memes show what ranges FP16 must hold."""
    expected: ScoreTable
    probes: Mapping[str, Array]
    tolerances: Mapping[str, Tolerances]
    ocr: OcrGate | None
    openvino: bool = False
    """Whether `cpu-int8` also gets a form for OpenVINO."""
    _copies: dict[float, LargeCopies] = field(default_factory=dict)

    def judge(self, candidate: Candidate) -> Attempt:
        """Check the candidate from file bytes to scores. Its files are deleted unless it passes."""
        spec = candidate.spec
        backend = self._open(candidate.graphs)
        preprocessor = self._with_shortcuts(spec, backend)
        report = self._check(spec, preprocessor, backend)
        if report.parity.misses and spec.precision == "fp16" and preprocessor.fast_resize:
            log.info("%s missed the gate with the SIMD resize: %s", spec.name, describe_misses(report.parity))
            preprocessor = self.reference.preprocessor
            report = self._check(spec, preprocessor, backend)
        graphs = self._describe_all(candidate, backend) if report.passed else {}
        backend.close()
        reading = None
        if report.passed and self.ocr:
            reading = self.ocr.choose(spec, preprocessor, lambda added: self._open({**candidate.graphs, **added}))
            report = replace(report, ocr=reading.parity, passed=reading.passed)
            graphs |= {name: self._describe(graph, *reading.probes[name]) for name, graph in reading.graphs.items()}
        if not report.passed:
            shutil.rmtree(self.folder / spec.name)
            return Attempt(report, None, candidate.float_layers)
        weights = sum(graph.weights.size for graph in graphs.values())
        variant = Variant(
            spec.target,
            spec.precision,
            graphs,
            parity=report.parity,
            checked_on=self.selection.checked_on,
            memory_megabytes=round(weights / 1e6 + spec.activation_megabytes(candidate.towers)),
            float_layers=candidate.float_layers,
            fp32_layers=candidate.fp32_layers,
            reduced_decoding=preprocessor.reduced_decoding,
            fast_resize=preprocessor.fast_resize,
            ocr_precision=reading.precision if reading else None,
            ocr_parity=report.ocr,
            kept_tokens=dict(candidate.towers[0].kept_tokens),
        )
        if self.openvino and variant.name in VARIANTS["openvino"]:
            try:
                variant = self._with_openvino(candidate, variant, preprocessor, reading)
            except DeviceError as error:
                log.warning("%s gets no form for OpenVINO, and runs on ONNX Runtime: %s", spec.name, error)
        return Attempt(report, variant, candidate.float_layers)

    def _with_openvino(
        self, candidate: Candidate, variant: Variant, preprocessor: Preprocessor, reading: Reading | None
    ) -> Variant:
        """Add each graph's form for OpenVINO, or raise `DeviceError` if they miss the probes or the gate there."""
        from hcedge.backends.openvino import OpenVinoBackend

        standard = {**candidate.graphs, **(reading.graphs if reading else {})}
        forms = {name: replace(graph, source=write_openvino_graph(graph.path)) for name, graph in standard.items()}
        with closing(OpenVinoBackend(forms)) as backend:
            arrays = {**self.probes, **(self.ocr.probe_arrays if self.ocr else {})}
            check_variant(backend, variant, arrays)
            report = self._check(candidate.spec, preprocessor, backend)
            if not report.passed:
                raise DeviceError(describe_misses(report.parity) or "it cannot score every meme")
            if self.ocr and reading:
                reading = self.ocr.recheck(candidate.spec, reading, preprocessor, backend)
                if not reading.passed:
                    cause = describe_misses(reading.parity) if reading.parity else ""
                    raise DeviceError(f"its OCR missed the gate. {cause}")
        graphs = {
            name: msgspec.structs.replace(graph, openvino=File.describe(self.folder, forms[name].path))
            for name, graph in variant.graphs.items()
        }
        return msgspec.structs.replace(
            variant,
            graphs=graphs,
            openvino_parity=report.parity,
            openvino_ocr_parity=reading.parity if reading else None,
        )

    def _open(self, graphs: Mapping[str, GraphFile]) -> CpuBackend:
        backend = CpuBackend(graphs)
        if is_large_cross(self.model.head):  # On the CPU, each run of NVIDIA's INT8 form expands all its weights.
            backend.workers = 1
        return backend

    def _check(self, spec: VariantSpec, preprocessor: Preprocessor, backend: Backend) -> ParityReport:
        predictor = Predictor(spec.name, preprocessor, backend, self.model.outputs)
        memes, truth, tolerances = self.selection.check, self.selection.truth, self.tolerances[spec.precision]
        return check_against(predictor, memes, truth, self.expected, spec.precision, tolerances).report

    def _with_shortcuts(self, spec: VariantSpec, backend: CpuBackend) -> Preprocessor:
        """Turn on the preprocessing shortcuts that this variant may try. Generated probes can vouch for none."""
        exact = self.reference.preprocessor
        if spec.precision == "fp32" or self.selection.checked_on == "generated probes":
            return exact
        fast = replace(exact, fast_resize=True)
        choices = [("the SIMD resize", fast, FAST_RESIZE_SCALE)]
        if spec.precision == "int8":  # Reduced decoding moves scores by more than a float variant may.
            both = replace(fast, reduced_decoding=True)
            choices.insert(0, ("reduced JPEG decoding and the SIMD resize", both, REDUCED_DECODING_SCALE))
        for name, preprocessor, scale in choices:
            predictor = Predictor(spec.name, preprocessor, backend, self.model.outputs)
            difference = self._large_copies(scale).mean_difference(predictor)
            allowed = difference <= (self.tolerances[spec.precision].mean_difference or 0)
            verdict = "takes" if allowed else "does without"
            log.info(
                "%s %s %s. The mean score difference on large copies is %.4f", spec.name, verdict, name, difference
            )
            if allowed:
                return preprocessor
        return exact

    def _large_copies(self, scale: float) -> LargeCopies:
        if scale not in self._copies:
            memes = itertools.compress(self.expected.with_captions(self.selection.check), self.expected.scored)
            self._copies[scale] = LargeCopies.make(list(memes), self.reference, scale)
        return self._copies[scale]

    def _describe_all(self, candidate: Candidate, backend: CpuBackend) -> dict[str, Graph]:
        """Describe the towers and the head. The CUDA provider's graphs are kept only if they match the probes too."""
        limits = {
            name: _PROBE_GROWTH * error + (_SCORE_ROOM if name == "head" else _FEATURE_ROOM)[candidate.spec.precision]
            for name, error in probe_errors(backend, self.probes, PROBE_ARRAYS).items()
        }
        cuda = candidate.cuda_graphs
        if cuda:
            fused = {
                name: replace(graph, source=cuda.get(name, graph.path)) for name, graph in candidate.graphs.items()
            }
            errors = probe_errors(CpuBackend(fused), self.probes, PROBE_ARRAYS)
            if not all(errors[name] <= limit for name, limit in limits.items()):
                log.warning(
                    "The fused graphs for the CUDA provider missed the probes, so it will run the standard ones"
                )
                cuda = {}
        return {
            name: self._describe(candidate.graphs[name], PROBE_ARRAYS[name], limit, cuda.get(name))
            for name, limit in limits.items()
        }

    def _describe(self, graph: GraphFile, probes: dict[str, str], limit: float, cuda: Path | None = None) -> Graph:
        onnx, weights = File.describe(self.folder, graph.path), File.describe(self.folder, weights_path(graph.path))
        return Graph(onnx, weights, graph.signature, probes, limit, File.describe(self.folder, cuda) if cuda else None)
