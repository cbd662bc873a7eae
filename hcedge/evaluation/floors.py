"""Floors for metrics, with which an evaluation can fail a build."""

from collections.abc import Mapping

from hcedge.errors import HcedgeError
from hcedge.evaluation.figures import Figures
from hcedge.evaluation.thresholds import require_prevalence
from hcedge.evaluation.traffic import Traffic

_OF_TRAFFIC = ("precision", "recall")
METRICS = ("accuracy", "weighted_f1", "macro_f1", "micro_f1", "auroc", "average_precision", *_OF_TRAFFIC)


def check_floors(floors: Mapping[str, float], prevalence: float | None) -> None:
    for name, floor in floors.items():
        if name not in METRICS or not 0 <= floor <= 1:
            raise HcedgeError(f"a floor is from 0 to 1, for one of {', '.join(METRICS)}, not {name}={floor:g}")
        require_prevalence(name, prevalence)


def missed_floors(floors: Mapping[str, float], figures: Figures, traffic: Traffic | None) -> list[str]:
    """Describe each floor that is missed. A metric that the memes leave undefined misses its floor."""
    values = {name: getattr(traffic if name in _OF_TRAFFIC else figures, name, None) for name in floors}
    return [
        f"{name} is {'undefined here' if value is None else f'{value:.4g}'}, and its floor is {floors[name]:g}"
        for name, value in values.items()
        if value is None or value < floors[name]
    ]
