"""Taking the towers from an earlier bundle of the same backbone, so that a retrained head needs only the gate."""

from dataclasses import dataclass
from pathlib import Path

from hcedge.bundle.index import Bundle, Variant
from hcedge_export.errors import ExportError
from hcedge_export.model.reference import Model
from hcedge_export.quantize.cross import is_large_cross


@dataclass(frozen=True)
class Reusable:
    folder: Path
    variants: dict[str, Variant]

    @classmethod
    def read(cls, folder: Path, model: Model) -> "Reusable":
        earlier = Bundle.read(folder)
        if earlier.model.towers_fingerprint != model.backbone.fingerprint:
            raise ExportError(f"{folder} has other towers than this model ({earlier.model.backbone}): drop --reuse")
        own_head = is_large_cross(model.head)  # Such a head has an INT8 form of its own, which needs calibration.
        return cls(folder, {v.name: v for v in earlier.variants if not (own_head and v.precision == "int8")})
