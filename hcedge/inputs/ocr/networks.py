"""What the OCR graphs take and give. The reader and the exporter both hold to this.

The detector turns a BGR tile into the probability of text at each pixel. A recogniser turns a BGR line into a code
point and its probability for each step of the line's width, where a code point of 0 is CTC's blank. A pixel value of
0 marks padding, so the reader raises black to 1.
"""

from collections.abc import Callable, Sequence

from hcedge.arrays import Floats, Pixels
from hcedge.bundle.graphs import Axis, Signature, Tensor

RunGraph = Callable[[str, Sequence[Pixels]], Sequence[Floats]]
"""Runs the graph of that name on images that may differ in size, and gives one output for each."""

TILE_SIDES = (64, 128, 192, 256, 320, 512)
"""Each side of the detector's input is one of these, so that a GPU never has to pad it."""

LINE_HEIGHT = 40
"""PP-OCRv6 was trained on lines of 48 pixels. It reads those of 40 as well, for three quarters of the work."""
SCRIPT_LINE_HEIGHT = 48
STEP = 8
"""The recogniser gives one symbol for this many columns of pixels."""
WIDEST_LINE = 2048

INPUT, OUTPUT = "pixels", "found"

_STEP_BUCKETS = (32, 64, 128, WIDEST_LINE // STEP)
_LINES_A_RUN = 8  # on a GPU, where each step of each line takes memory for 18,710 classes
_ONE_ROW_A_RUN = 1  # A CPU gains nothing from a batch, and its graphs do not mask padding.


def detector_signature() -> Signature:
    """A GPU takes one tile at a time too, because tiles of different shapes would be padded."""
    side = Axis(TILE_SIDES[0], 256, TILE_SIDES, padding_matters=True)
    inputs, outputs = Tensor("uint8", ("height", "width", 3)), Tensor("float32", ("height", "width"))
    axes = {"height": side, "width": side}
    return Signature(
        {INPUT: inputs}, {OUTPUT: outputs}, _ONE_ROW_A_RUN, axes, max_batch=1, lazy=True, spreads_runs=True
    )


def recogniser_signature(height: int) -> Signature:
    inputs, outputs = Tensor("uint8", (height, "steps", STEP * 3)), Tensor("float32", ("steps", 2))
    axes = {"steps": Axis(2, 64, _STEP_BUCKETS)}
    return Signature(
        {INPUT: inputs}, {OUTPUT: outputs}, _ONE_ROW_A_RUN, axes, max_batch=_LINES_A_RUN, lazy=True, spreads_runs=True
    )


def in_steps(line: Pixels) -> Pixels:
    """Give a line [height, width, 3] the shape of a recogniser's input, which shares its axis with the output."""
    return line.reshape(len(line), -1, STEP * 3)
