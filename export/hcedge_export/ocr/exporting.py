"""Writing the OCR graphs of each variant, with their signatures and probes."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import onnx_ir as ir

from hcedge.arrays import Array, Floats, Pixels
from hcedge.bundle.graphs import GraphFile
from hcedge.bundle.index import Precision, Target
from hcedge.bundle.ocr import DETECTOR, RECOGNISER, OcrSettings
from hcedge.errors import MissingExtraError
from hcedge.inputs.images import ImageSource
from hcedge.inputs.ocr import networks
from hcedge.inputs.ocr.networks import INPUT, LINE_HEIGHT, OUTPUT, SCRIPT_LINE_HEIGHT, STEP
from hcedge.inputs.ocr.stock import ScriptModel, StockNetworks, code_points, listed_alphabet, stock_path
from hcedge_export.graphs.builder import save_graph
from hcedge_export.graphs.dialects import CpuDialect, Dialect
from hcedge_export.graphs.half import to_half
from hcedge_export.graphs.rules import check_rules
from hcedge_export.ocr.int8 import Int8Writer
from hcedge_export.ocr.samples import collect_samples, probe_line, probe_tile
from hcedge_export.ocr.signatures import detector_signature, recogniser_signature
from hcedge_export.ocr.source import load_network
from hcedge_export.ocr.writer import FloatWriter, PaddedLineWriter, append_best_symbols

_LARGEST_CODE = 63  # As in the towers, seven-bit weights cannot overflow the integer kernels of any CPU.
_RANGE_SAMPLES = 24


def ocr_available() -> bool:
    """Whether the `ocr` extra is installed."""
    try:
        return stock_path(DETECTOR).is_file()
    except MissingExtraError:
        return False


@dataclass(frozen=True)
class OcrExport:
    """The OCR of one bundle."""

    scripts: tuple[ScriptModel, ...] = ()
    calibration_images: Sequence[ImageSource] = ()
    threads: int | None = None

    @property
    def settings(self) -> OcrSettings:
        return OcrSettings(tuple(model.script for model in self.scripts))

    def write_files(self, bundle: Path) -> list[Path]:
        """Copy the Tesseract models, which every variant shares, into the bundle's folder."""
        copies = {
            bundle / model.script.file: model.path for model in self.scripts if model.script.engine == "tesseract"
        }
        for copy, original in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, copy)
        return list(copies)

    def write_graphs(self, folder: Path, target: Target, precision: Precision) -> dict[str, GraphFile]:
        """Write one variant's graphs as `folder/NAME.onnx`.

        On NVIDIA GPUs the INT8 variant has the FP16 graphs, because the networks are too small to gain from less.
        Further recognisers run seldom, so they stay in FP32 everywhere.
        """
        graphs = {}
        for name in self._heights:
            wanted: Precision = precision if name in (DETECTOR, RECOGNISER) else "fp32"
            half = target == "nvidia" and wanted != "fp32"
            model = self._graph(name, target, integer=target == "cpu" and wanted == "int8", half=half)
            path = save_graph(model, folder / f"{name}.onnx")
            if target == "nvidia":
                check_rules(path, half=half)
            height = self._heights[name]
            signature = recogniser_signature(height) if height else detector_signature()
            graphs[name] = GraphFile(path, signature)
        return graphs

    def probes(self) -> dict[str, dict[str, Array]]:
        """For each graph, a batch of one input and the full-precision reader's output for it."""
        run, probes = StockNetworks(self.threads, self.scripts), {}

        def output(name: str, pixels: Pixels) -> Floats:
            return run(name, [pixels])[0]

        for name, height in self._heights.items():
            pixels = probe_line(height, partial(output, name)) if height else probe_tile()
            row = networks.in_steps(pixels) if height else pixels
            probes[name] = {INPUT: row[None], OUTPUT: output(name, pixels)[None]}
        return probes

    @property
    def _heights(self) -> dict[str, int | None]:
        """Each graph's name, with the height of its lines if it is a recogniser."""
        further = [model.script.graph for model in self.scripts if model.script.engine == "pp-ocr"]
        return {DETECTOR: None, RECOGNISER: LINE_HEIGHT, **dict.fromkeys(further, SCRIPT_LINE_HEIGHT)}

    @cached_property
    def _samples(self) -> dict[str, list[Pixels]]:
        return collect_samples(self.calibration_images, self.threads)

    def _graph(self, name: str, target: Target, *, integer: bool, half: bool) -> ir.Model:
        script = next((model for model in self.scripts if model.script.graph == name), None)
        source, height = load_network(script.path if script else stock_path(name)), self._heights[name]
        graph = CpuDialect(name) if target == "cpu" else Dialect(name)
        if integer:
            writer: FloatWriter = Int8Writer(source, graph, self._samples[name], _LARGEST_CODE)
        else:
            writer = (PaddedLineWriter if height and target == "nvidia" else FloatWriter)(source, graph)
        if height:
            steps = graph.input(INPUT, ir.DataType.UINT8, ["batch", height, "steps", STEP * 3])
            model = graph.finish(writer.write(steps, [0, height, -1, 3]), OUTPUT, ["batch", "steps", "classes"])
        else:
            tiles = graph.input(INPUT, ir.DataType.UINT8, ["batch", "height", "width", 3])
            model = graph.finish(
                graph.op("Squeeze", writer.write(tiles, [0, 0, 0, 3]), [1]), OUTPUT, ["batch", "height", "width"]
            )
        if half:
            rows = (networks.in_steps(row) if height else row for row in self._samples[name][:_RANGE_SAMPLES])
            to_half(model, ({INPUT: row[None]} for row in rows))
        if height:  # after the move to FP16, which cannot hold a code point
            alphabet = script.alphabet if script else listed_alphabet(source.metadata_props)
            append_best_symbols(graph, code_points(alphabet), grouped=integer)
        return model
