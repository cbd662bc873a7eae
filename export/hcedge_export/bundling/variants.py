"""Writing each variant, and trying again with less approximation when it misses the gate."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Variant
from hcedge.evaluation.gate import describe_misses
from hcedge.host.progress import log
from hcedge_export.bundling.gate import Attempt, Candidate, Gate
from hcedge_export.bundling.reuse import Reusable
from hcedge_export.bundling.specs import VariantSpec
from hcedge_export.graphs.builder import save_graph, weights_path
from hcedge_export.graphs.cuda import write_cuda_graph
from hcedge_export.graphs.dialects import Dialect
from hcedge_export.graphs.head import head_graph
from hcedge_export.graphs.rules import check_rules
from hcedge_export.model.reference import best_device, graph_signatures
from hcedge_export.quantize.calibration import quantize_tower
from hcedge_export.quantize.cross import CROSS_LAYER, is_large_cross, quantize_cross
from hcedge_export.quantize.damage import rank_layers
from hcedge_export.quantize.schedules import choose_schedule
from hcedge_export.towers.description import Linear, Tower, describe_towers

_HEAD = "head.onnx"
# Each retry returns this share of the layers to float. There are few steps, so that the gate's memes have little
# influence on the result. With more than half of its layers in float, INT8 would gain little.
_FLOAT_SHARES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


def attempt_all(
    gate: Gate, specs: Sequence[VariantSpec], reusable: Reusable, *, merge_tokens: bool
) -> Iterator[Attempt]:
    """Yield the last attempt at each variant."""
    towers, int8 = describe_towers(gate.model.backbone), []
    for spec in specs:
        if (earlier := reusable.variants.get(spec.name)) and (merge_tokens or not earlier.kept_tokens):
            attempt = gate.judge(_copy(gate, spec, towers, reusable, earlier))
            if attempt.variant or (spec.precision == "int8" and not gate.selection.can_calibrate):
                yield attempt
                continue
            log.info("%s missed the gate with the earlier towers, so it is written afresh", spec.name)
        if spec.precision == "int8":
            int8.append(spec)
        else:
            yield gate.judge(_write(gate, spec, towers))
    if int8:  # One calibration serves every target.
        bounds = [spec.largest_code for spec in int8]
        quantized = [quantize_tower(tower, gate.sample, bounds, best_device()) for tower in towers]
        for spec, *pair in zip(int8, *quantized, strict=True):
            yield _attempt_int8(gate, spec, pair, merge_tokens=merge_tokens and spec.target == "cpu")


def _attempt_int8(gate: Gate, spec: VariantSpec, towers: Sequence[Tower], *, merge_tokens: bool) -> Attempt:
    """After a miss, first stop merging tokens, and then return the most damaging layers to float.

    The gate's memes only decide how many layers go back to float. They never affect which ones.
    """
    large = is_large_cross(gate.model.head)
    cross = quantize_cross(gate.model, gate.sample, spec.largest_code) if large else None
    limit = gate.tolerances["int8"].mean_difference or 1
    if merge_tokens and (merging := choose_schedule(gate.model, towers, gate.sample, limit)):
        if (attempt := gate.judge(_write(gate, spec, [merging, towers[1]], cross))).variant:
            return attempt
        log.info("%s missed the gate with merged tokens, so it is tried without", spec.name)
    attempt = gate.judge(_write(gate, spec, towers, cross))
    if not attempt.report.parity.misses:
        return attempt
    ranking = rank_layers(towers, gate.model.head, gate.sample, best_device())
    steps = [ranking[:count] for count in sorted({int(share * len(ranking)) for share in _FLOAT_SHARES} - {0})]
    if large:  # This layer costs the most in float, so it goes last.
        steps.append([*steps[-1], CROSS_LAYER])
    for layers in steps:
        misses = describe_misses(attempt.report.parity)
        log.info("%s missed the gate: %s. Trying with %d layers in float", spec.name, misses, len(layers))
        attempt = gate.judge(_write(gate, spec, towers, cross, layers))
        if not attempt.report.parity.misses:
            break
    return attempt


def _write(
    gate: Gate,
    spec: VariantSpec,
    towers: Sequence[Tower],
    cross: Linear | None = None,
    float_layers: Sequence[str] = (),
) -> Candidate:
    signatures = graph_signatures(gate.model.backbone, packed=spec.target == "cpu")
    graphs = {"head": _write_head(gate, spec, None if CROSS_LAYER in float_layers else cross)}
    cuda_graphs: dict[str, Path] = {}
    fp32_layers = []
    for tower in towers:
        path = gate.folder / spec.name / f"{tower.name}.onnx"
        graphs[tower.name] = GraphFile(path, signatures[tower.name])
        in_fp32 = spec.write(tower.with_float(float_layers), gate.sample, path)
        if spec.precision == "fp16" and not in_fp32:
            cuda_graphs[tower.name] = write_cuda_graph(tower, path)
        fp32_layers += in_fp32
    return Candidate(spec, towers, graphs, tuple(float_layers), tuple(fp32_layers), cuda_graphs)


def _copy(gate: Gate, spec: VariantSpec, towers: Sequence[Tower], reusable: Reusable, earlier: Variant) -> Candidate:
    """Pair another bundle's towers, which depend on the backbone alone, with this model's head."""
    folder, graphs = gate.folder / spec.name, {"head": _write_head(gate, spec, None)}
    cuda_graphs: dict[str, Path] = {}
    folder.mkdir()
    for tower in towers:
        graph, path = earlier.graphs[tower.name], folder / f"{tower.name}.onnx"
        graphs[tower.name] = GraphFile(path, graph.signature)
        checked = graph.open(reusable.folder).path
        shutil.copyfile(checked, path)
        shutil.copyfile(weights_path(checked), weights_path(path))
        if graph.cuda:
            cuda_graphs[tower.name] = path.with_suffix(".cuda.onnx")
            graph.open(reusable.folder, fused=True)  # This refuses a graph that would read any other file.
            cuda_graphs[tower.name].write_bytes(graph.cuda.read(reusable.folder))
    towers = [replace(towers[0], kept_tokens=earlier.kept_tokens), towers[1]]
    return Candidate(spec, towers, graphs, earlier.float_layers, earlier.fp32_layers, cuda_graphs)


def _write_head(gate: Gate, spec: VariantSpec, cross: Linear | None) -> GraphFile:
    """All variants share one FP32 head, unless a large cross head has an INT8 form."""
    path = gate.folder / spec.name / _HEAD if cross else gate.folder / _HEAD
    if not path.exists():
        save_graph(head_graph(gate.model.head, spec.dialect if cross else Dialect, cross), path)
        if spec.target == "nvidia" or not cross:
            check_rules(path, half=False)
    return GraphFile(path, graph_signatures(gate.model.backbone, gate.model.head)["head"])
