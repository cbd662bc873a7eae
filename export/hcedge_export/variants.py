"""Writing each variant, and keeping it only if it passes the gate."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hcedge.backends.ort import CpuBackend
from hcedge.bundle import File, Graph, Precision, Target, Variant
from hcedge.gate import Tolerances, describe_misses
from hcedge.parity import ParityReport, hold_against
from hcedge.preprocessing import Preprocessor
from hcedge.progress import log
from hcedge.runs import Run
from hcedge.scoring import Scorer
from hcedge_export.graphs.builder import save_graph, weights_path
from hcedge_export.graphs.dialects import CpuDialect, CpuInt8Dialect, Dialect
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.model.reference import Model, best_device
from hcedge_export.quantize.damage import rank_layers
from hcedge_export.quantize.forward import Sample
from hcedge_export.selection import Selection
from hcedge_export.tower import Tower


@dataclass(frozen=True)
class Recipe:
    target: Target
    precision: Precision
    dialect: Callable[[str], Dialect]
    largest_code: int = 0
    """The bound on INT8 weights."""

    @property
    def name(self) -> str:
        return f"{self.target}-{self.precision}"


RECIPES = (
    Recipe("cpu", "fp32", CpuDialect),
    # AVX2 without VNNI sums pairs of products in 16 bits. Seven-bit weights cannot overflow that, on any CPU.
    Recipe("cpu", "int8", CpuInt8Dialect, largest_code=63),
)


@dataclass(frozen=True)
class Outcome:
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
    head: Path
    selection: Selection
    expected: Run
    tolerances: Mapping[str, Tolerances]

    def attempt(self, recipe: Recipe, towers: Sequence[Tower], float_layers: Sequence[str] = ()) -> Outcome:
        """Write the variant and run its own files, as a user would. They are deleted again unless it passes."""
        paths = {"head": self.head}
        for tower in towers:
            graph = tower_graph(tower.with_float(float_layers), recipe.dialect)
            paths[tower.name] = save_graph(graph, self.folder / recipe.name / f"{tower.name}.onnx")
        memes, truth = self.selection.check, self.selection.truth
        with Scorer(recipe.name, self.preprocessor, CpuBackend(paths), self.model.outputs) as scorer:
            report = hold_against(
                scorer, memes, truth, self.expected, recipe.precision, self.tolerances[recipe.precision]
            )
        if not report.passed:
            shutil.rmtree(self.folder / recipe.name)
            return Outcome(report, None, tuple(float_layers))
        graphs = {name: self._describe(path) for name, path in paths.items()}
        variant = Variant(
            recipe.target,
            recipe.precision,
            **graphs,
            parity=report.parity,
            checked_on=self.selection.checked_on,
            float_layers=tuple(float_layers),
        )
        return Outcome(report, variant, tuple(float_layers))

    def attempt_int8(self, recipe: Recipe, towers: Sequence[Tower], sample: Sample) -> Outcome:
        """On a miss, return more and more layers to float, in an order that only the calibration memes decide."""
        outcome = self.attempt(recipe, towers)
        if not outcome.report.parity.misses:
            return outcome
        ranking = rank_layers(towers, self.model.head, sample, best_device())
        for count in _ladder(len(ranking)):
            misses = describe_misses(outcome.report.parity)
            log.info("%s missed the gate: %s. Trying with %d layers in float", recipe.name, misses, count)
            outcome = self.attempt(recipe, towers, ranking[:count])
            if not outcome.report.parity.misses:
                break
        return outcome

    def _describe(self, graph: Path) -> Graph:
        return Graph(File.describe(self.folder, graph), File.describe(self.folder, weights_path(graph)))


def _ladder(layers: int) -> Iterator[int]:
    """Few steps, so that the gate's memes get little say. Past half of the layers, INT8 would gain little."""
    yield from sorted({layers // share for share in (32, 16, 8, 4, 2)} - {0})
