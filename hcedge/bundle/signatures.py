"""The signatures of the two towers and the head."""

from hcedge.bundle.graphs import Axis, Signature, Tensor

_PIXELS_PER_CPU_RUN = 2 * 224 * 224
_TOKENS_PER_CPU_RUN = 128
_PACKED_TOKENS_PER_CPU_RUN = 192  # Longer runs read the weights less often, but attention grows with their square.
_VIEWS_PER_CPU_RUN = 64  # The full cross head takes 4 MB for each view.
_SHORTEST_WINDOW, _TYPICAL_WINDOW = 2, 32
_SHORT_BUCKETS = (24, 48)

PROBE_ARRAYS = {
    "image": {"pixels": "pixels", "features": "image"},
    "text": {"token_ids": "token_ids", "lengths": "lengths", "features": "text"},
    "head": {"image_features": "image", "text_features": "text", "scores": "scores"},
}


def image_signature(size: int, width: int) -> Signature:
    frames = max(_PIXELS_PER_CPU_RUN // size**2, 1)
    return Signature({"pixels": Tensor("uint8", (size, size, 3))}, {"features": Tensor("float32", (width,))}, frames)


def text_signature(context: int, width: int, *, causal: bool = True, packed: bool = False) -> Signature:
    """A causal tower takes any length, because padding on the right changes nothing before it.

    Any other tower always takes its whole context. `packed` says that a causal tower's graph drops the padding itself.
    """
    features = {"features": Tensor("float32", (width,))}
    if not causal:
        inputs = {"token_ids": Tensor("int32", (context,)), "lengths": Tensor("int32")}
        return Signature(inputs, features, max(_TOKENS_PER_CPU_RUN // context, 1))
    buckets = (*(length for length in _SHORT_BUCKETS if length < context), context)
    inputs = {"token_ids": Tensor("int32", ("length",)), "lengths": Tensor("int32")}
    axes = {"length": Axis(_SHORTEST_WINDOW, min(_TYPICAL_WINDOW, context), buckets)}
    return Signature(
        inputs, features, _PACKED_TOKENS_PER_CPU_RUN if packed else _TOKENS_PER_CPU_RUN, axes, packs_rows=packed
    )


def head_signature(image_width: int, text_width: int, outputs: int) -> Signature:
    inputs = {"image_features": Tensor("float32", (image_width,)), "text_features": Tensor("float32", (text_width,))}
    return Signature(inputs, {"scores": Tensor("float32", (outputs,))}, _VIEWS_PER_CPU_RUN, save_memory=True)
