"""Writing each variant, and keeping it only if it passes the gate."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hcedge.arrays import Array
from hcedge.backends.ort import CpuBackend
from hcedge.backends.probes import probe_errors
from hcedge.bundle.files import File
from hcedge.bundle.graphs import Graph, GraphFile, Signature
from hcedge.bundle.index import Variant
from hcedge.bundle.parity import Tolerances
from hcedge.bundle.signatures import PROBE_ARRAYS
from hcedge.evaluation.gate import describe_misses
from hcedge.evaluation.parity import ParityReport, check_against
from hcedge.host.progress import log
from hcedge.inference.predictor import Predictor
from hcedge.inference.score_table import ScoreTable
from hcedge.inputs.preprocessing import Preprocessor
from hcedge_export.bundling.selection import Selection
from hcedge_export.bundling.specs import VariantSpec
from hcedge_export.graphs.builder import save_graph, weights_path
from hcedge_export.graphs.dialects import Dialect
from hcedge_export.graphs.head import head_graph
from hcedge_export.graphs.rules import check_rules
from hcedge_export.model.reference import Model, best_device, graph_signatures
from hcedge_export.quantize.cross import CROSS_LAYER, is_large_cross, quantize_cross
from hcedge_export.quantize.damage import rank_layers
from hcedge_export.quantize.schedules import choose_schedule
from hcedge_export.towers.description import Linear, Tower
from hcedge_export.towers.forward import Sample

SHARED_HEAD = "head.onnx"

_PROBE_GROWTH = 1.5
_FEATURE_ROOM = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.05}
_SCORE_ROOM = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.15}


@dataclass(frozen=True)
class Attempt:
    """A variant's report, and its entry in the bundle if it passed."""

    report: ParityReport
    variant: Variant | None
    float_layers: tuple[str, ...]


@dataclass(frozen=True)
class Gate:
    """What every variant of one export is held against."""

    folder: Path
    model: Model
    preprocessor: Preprocessor
    selection: Selection
    sample: Sample
    """The calibration memes. Without any, the gate's own show what ranges FP16 must hold."""
    expected: ScoreTable
    probes: Mapping[str, Array]
    tolerances: Mapping[str, Tolerances]
    merge_tokens: bool

    def attempt(
        self, spec: VariantSpec, towers: Sequence[Tower], cross: Linear | None = None, float_layers: Sequence[str] = ()
    ) -> Attempt:
        """Write the variant and run its own files, as a user would. They are deleted again unless it passes."""
        paths, in_fp32 = {"head": self._write_head(spec, None if CROSS_LAYER in float_layers else cross)}, []
        for tower in towers:
            paths[tower.name] = self.folder / spec.name / f"{tower.name}.onnx"
            in_fp32 += spec.write(tower.with_float(float_layers), self.sample, paths[tower.name])
        return self._judge(spec, towers, paths, float_layers, in_fp32)

    def attempt_reuse(self, spec: VariantSpec, towers: Sequence[Tower], folder: Path, earlier: Variant) -> Attempt:
        """Try another bundle's towers, which depend on the backbone alone, with this model's head."""
        paths = {"head": self._write_head(spec, None)}
        (self.folder / spec.name).mkdir()
        for tower in towers:
            graph, paths[tower.name] = earlier.graphs[tower.name], self.folder / spec.name / f"{tower.name}.onnx"
            shutil.copyfile(graph.weights.verify(folder), weights_path(paths[tower.name]))
            shutil.copyfile(graph.onnx.verify(folder), paths[tower.name])
            self._describe(tower.name, paths[tower.name], graph.probe_limit).confined(self.folder)
        towers = [replace(towers[0], kept_tokens=earlier.kept_tokens), towers[1]]
        return self._judge(spec, towers, paths, earlier.float_layers, earlier.fp32_layers)

    def _judge(
        self,
        spec: VariantSpec,
        towers: Sequence[Tower],
        paths: Mapping[str, Path],
        float_layers: Sequence[str],
        in_fp32: Sequence[str],
    ) -> Attempt:
        memes, truth = self.selection.check, self.selection.truth
        # Its error is small beside INT8's own, and past what the float variants are allowed.
        preprocessor = replace(self.preprocessor, reduced_decoding=spec.precision == "int8")
        backend = CpuBackend({name: GraphFile(paths[name], signature) for name, signature in self._signatures.items()})
        if is_large_cross(self.model.head):  # on the CPU, each run of NVIDIA's INT8 form expands all its weights
            backend.workers = 1
        with Predictor(spec.name, preprocessor, backend, self.model.outputs) as predictor:
            report = check_against(
                predictor, memes, truth, self.expected, spec.precision, self.tolerances[spec.precision]
            ).report
            errors = probe_errors(backend, self.probes, PROBE_ARRAYS)
        if not report.passed:
            shutil.rmtree(self.folder / spec.name)
            return Attempt(report, None, tuple(float_layers))
        graphs = {
            name: self._describe(name, paths[name], _probe_limit(name, errors[name], spec.precision)) for name in errors
        }
        weights = sum(graph.weights.size for graph in graphs.values())
        variant = Variant(
            spec.target,
            spec.precision,
            graphs,
            parity=report.parity,
            checked_on=self.selection.checked_on,
            memory_megabytes=round(weights / 1e6 + spec.activation_megabytes(towers)),
            fp32_layers=tuple(in_fp32),
            float_layers=tuple(float_layers),
            reduced_decoding=preprocessor.reduced_decoding,
            kept_tokens=dict(towers[0].kept_tokens),
        )
        return Attempt(report, variant, tuple(float_layers))

    def attempt_int8(self, spec: VariantSpec, towers: Sequence[Tower]) -> Attempt:
        """On a miss, stop merging tokens, and then return layers to float in an order that calibration decides."""
        large = is_large_cross(self.model.head)
        cross = quantize_cross(self.model, self.sample, spec.largest_code) if large else None
        limit = self.tolerances["int8"].mean_difference or 1
        may_merge = self.merge_tokens and spec.target == "cpu"
        if may_merge and (merging := choose_schedule(self.model, towers, self.sample, limit)):
            if (attempt := self.attempt(spec, [merging, towers[1]], cross)).variant:
                return attempt
            log.info("%s missed the gate with merged tokens. Trying without", spec.name)
        attempt = self.attempt(spec, towers, cross)
        if not attempt.report.parity.misses:
            return attempt
        ranking = rank_layers(towers, self.model.head, self.sample, best_device())
        ladder = [ranking[:count] for count in _ladder(len(ranking))]
        if large:  # the dearest layer to lose, so it goes last
            ladder.append([*ladder[-1], CROSS_LAYER])
        for layers in ladder:
            misses = describe_misses(attempt.report.parity)
            log.info("%s missed the gate: %s. Trying with %d layers in float", spec.name, misses, len(layers))
            attempt = self.attempt(spec, towers, cross, layers)
            if not attempt.report.parity.misses:
                break
        return attempt

    def _write_head(self, spec: VariantSpec, cross: Linear | None) -> Path:
        """One FP32 head serves every variant, but for the INT8 form of a large cross head."""
        path = self.folder / spec.name / SHARED_HEAD if cross else self.folder / SHARED_HEAD
        if not path.exists():
            save_graph(head_graph(self.model.head, spec.dialect if cross else Dialect, cross), path)
            if spec.target == "nvidia" or not cross:
                check_rules(path, half=False)
        return path

    @property
    def _signatures(self) -> dict[str, Signature]:
        return graph_signatures(self.model.backbone, self.model.head)

    def _describe(self, name: str, path: Path, probe_limit: float) -> Graph:
        onnx, weights = File.describe(self.folder, path), File.describe(self.folder, weights_path(path))
        return Graph(onnx, weights, self._signatures[name], PROBE_ARRAYS[name], probe_limit)


def _probe_limit(graph: str, error: float, precision: str) -> float:
    """Leave room for a sound GPU, whose rounding differs from this CPU's. An overflow lands far outside it."""
    return _PROBE_GROWTH * error + (_SCORE_ROOM if graph == "head" else _FEATURE_ROOM)[precision]


def _ladder(layers: int) -> Iterator[int]:
    """Few steps, so that the gate's memes get little say. Past half of the layers, INT8 would gain little."""
    yield from sorted({layers // share for share in (32, 16, 8, 4, 2)} - {0})
