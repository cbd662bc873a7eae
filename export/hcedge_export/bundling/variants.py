"""Writing each variant, and keeping it only if it passes the gate."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hcedge.bundle.files import File
from hcedge.bundle.graphs import Graph
from hcedge.bundle.parity import Tolerances

from hcedge.backends.ort import CpuBackend
from hcedge.backends.probes import ProbeErrors, Probes
from hcedge.bundle.index import Variant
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
from hcedge_export.model.reference import Model, best_device
from hcedge_export.quantize.cross import CROSS_LAYER, is_large_cross, quantize_cross
from hcedge_export.quantize.damage import rank_layers
from hcedge_export.quantize.schedules import choose_schedule
from hcedge_export.towers.description import Linear, Tower
from hcedge_export.towers.forward import Sample

SHARED_HEAD = "head.onnx"

_PROBE_ROOM = {"fp32": (1e-3, 1e-3), "fp16": (0.02, 0.02), "int8": (0.05, 0.15)}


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
    probes: Probes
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
            self._describe(paths[tower.name]).confined(self.folder)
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
        backend = CpuBackend(paths)
        if is_large_cross(self.model.head):  # on the CPU, each run of NVIDIA's INT8 form expands all its weights
            backend.workers = 1
        with Predictor(spec.name, preprocessor, backend, self.model.outputs) as predictor:
            report = check_against(
                predictor, memes, truth, self.expected, spec.precision, self.tolerances[spec.precision]
            ).report
            probe_errors = self.probes.errors(predictor.backend)
        if not report.passed:
            shutil.rmtree(self.folder / spec.name)
            return Attempt(report, None, tuple(float_layers))
        graphs = {name: self._describe(path) for name, path in paths.items()}
        weights = sum(graph.weights.size for graph in graphs.values())
        variant = Variant(
            spec.target,
            spec.precision,
            **graphs,
            parity=report.parity,
            checked_on=self.selection.checked_on,
            probe_limits=_probe_limits(probe_errors, spec.precision),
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

    def _describe(self, graph: Path) -> Graph:
        return Graph(File.describe(self.folder, graph), File.describe(self.folder, weights_path(graph)))


def _probe_limits(here: ProbeErrors, precision: str) -> ProbeErrors:
    """Room for a sound GPU, whose rounding differs from this CPU's. A collapse or an overflow is far outside it."""
    features, score = _PROBE_ROOM[precision]
    return ProbeErrors(1.5 * here.image + features, 1.5 * here.text + features, 1.5 * here.score + score)


def _ladder(layers: int) -> Iterator[int]:
    """Few steps, so that the gate's memes get little say. Past half of the layers, INT8 would gain little."""
    yield from sorted({layers // share for share in (32, 16, 8, 4, 2)} - {0})
