"""The shapes that a bundle declares for its OCR graphs."""

from hcedge.bundle.graphs import Axis, Signature, Tensor
from hcedge.inputs.ocr.networks import INPUT, OUTPUT, STEP, TILE_SIDES, WIDEST_LINE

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
