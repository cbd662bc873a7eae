"""What the OCR graphs take and give. The reader and the exporter both hold to this.

The detector turns a BGR tile into the probability of text at each pixel. A recogniser turns a BGR line into a code
point and its probability for each step of the line's width, where a code point of 0 is CTC's blank. A pixel value of
0 marks padding, so the reader raises black to 1.
"""

from collections.abc import Callable, Sequence

from hcedge.arrays import Floats, Pixels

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
LINE_STEPS = (6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224)
"""Each line is stretched to one of these widths, because OpenVINO compiles kernels for every new shape."""

INPUT, OUTPUT = "pixels", "found"


def in_steps(line: Pixels) -> Pixels:
    """Give a line [height, width, 3] the shape of a recogniser's input, which shares its axis with the output."""
    return line.reshape(len(line), -1, STEP * 3)
