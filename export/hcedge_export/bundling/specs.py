"""The variants that can be exported, and how each one's graphs are written."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from hcedge.bundle.index import Precision, Target
from hcedge.host.progress import progress
from hcedge_export.errors import ExportError
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect, CpuInt8Dialect, Dialect, NvidiaDialect
from hcedge_export.graphs.half import to_half
from hcedge_export.graphs.rules import check_rules
from hcedge_export.graphs.towers import tower_graph
from hcedge_export.towers.description import Tower
from hcedge_export.towers.forward import Sample

_ESTIMATE_BATCH = 8


@dataclass(frozen=True)
class VariantSpec:
    target: Target
    precision: Precision
    dialect: Callable[[str], Dialect]
    largest_code: int = 0
    """The largest magnitude of an INT8 weight."""
    half: bool = False
    """Whether everything that is not INT8 is FP16."""
    usual: bool = True
    """Whether the variant is written by default. If not, both its target and its precision must be named."""

    @property
    def name(self) -> str:
        return f"{self.target}-{self.precision}"

    def write(self, tower: Tower, sample: Sample, path: Path) -> list[str]:
        """Write the tower's graph, and return the parts that had to stay in FP32."""
        graph, in_fp32 = tower_graph(tower, self.dialect), []
        if self.half:
            in_fp32 = to_half(graph, progress(sample.graph_inputs(tower), f"FP16 ranges of the {tower.name} tower"))
        save_graph(graph, path)
        if self.target == "nvidia":
            check_rules(path, half=self.half)
        return in_fp32

    def activation_megabytes(self, towers: Sequence[Tower]) -> float:
        """Estimate one block's live tensors: six of the stream's size, two hidden layers and two attention maps."""
        count = 0
        for tower in towers:
            tokens, hidden = len(tower.embedding.positions), len(tower.blocks[0].mlp_input.bias)
            count += tokens * (6 * tower.width + 2 * hidden + 2 * tower.heads * tokens)
        return _ESTIMATE_BATCH * count * (2 if self.half else 4) / 1e6


VARIANT_SPECS = (
    VariantSpec("cpu", "fp32", CpuDialect),
    # AVX2 without VNNI sums pairs of products in 16 bits. Seven-bit weights cannot overflow that, on any CPU.
    VariantSpec("cpu", "int8", CpuInt8Dialect, largest_code=63),
    VariantSpec("nvidia", "fp32", NvidiaDialect, usual=False),
    VariantSpec("nvidia", "fp16", NvidiaDialect, half=True),
    VariantSpec("nvidia", "int8", NvidiaDialect, largest_code=127, half=True),
)


def choose_specs(targets: Collection[str], precisions: Collection[str], *, has_data: bool) -> list[VariantSpec]:
    specs = [
        spec
        for spec in VARIANT_SPECS
        if (spec.target in targets or (spec.usual and not targets))
        and (spec.precision in precisions or (spec.usual and not precisions))
    ]
    covered = {word for spec in specs for word in (spec.target, spec.precision)}
    if unmet := [word for word in (*targets, *precisions) if word not in covered]:
        raise ExportError(
            f"no variant fits {' with '.join(unmet)}. There are {', '.join(spec.name for spec in VARIANT_SPECS)}"
        )
    if "int8" in precisions and not has_data:
        raise ExportError("INT8 is calibrated on memes: give --data. They need no labels")
    return specs
