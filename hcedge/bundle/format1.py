"""Converting the index of a format 1 bundle as it is read. Its other files need no change."""

from typing import Any

import msgspec

from hcedge.bundle.signatures import PROBE_ARRAYS, head_signature, image_signature, text_signature


def upgrade(index: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has exactly three graphs, whose signatures follow from the model's sizes."""
    model, settings = index["model"], index["preprocessing"]
    signatures = {
        "image": image_signature(settings["image_size"], model["image_width"]),
        "text": text_signature(settings["context_length"], model["text_width"]),
        "head": head_signature(model["image_width"], model["text_width"], len(index["outputs"])),
    }
    for variant in index["variants"]:
        variant["parity"]["threshold"] = index["outputs"][0].get("threshold", 0.5)
        limits = variant["probe_limits"] | {"head": variant["probe_limits"]["score"]}
        variant["graphs"] = {
            name: {**variant[name], "signature": signature, "probes": PROBE_ARRAYS[name], "probe_limit": limits[name]}
            for name, signature in msgspec.to_builtins(signatures).items()
        }
    return index
