"""Settling the threshold and the prevalence that a bundle is written with."""

from dataclasses import dataclass, replace

from hcedge.bundle.settings import main_outputs, with_prevalence
from hcedge.errors import ManifestError
from hcedge.evaluation.thresholds import OperatingPoint, describe_useless
from hcedge.evaluation.traffic import check_prevalence
from hcedge.host.progress import log
from hcedge.inference.score_table import ScoreTable
from hcedge_export.bundling.selection import Selection
from hcedge_export.errors import ExportError
from hcedge_export.model.reference import Model


@dataclass(frozen=True)
class ThresholdPlan:
    model: Model
    selection: Selection
    point: OperatingPoint | None

    @classmethod
    def check(
        cls, model: Model, selection: Selection, threshold: float | str | None, prevalence: float | None
    ) -> "ThresholdPlan":
        """Refuse what can be refused before the reference has scored the gate's memes."""
        check_prevalence(prevalence)
        model = replace(model, outputs=with_prevalence(model.outputs, prevalence))
        point = None if threshold is None else OperatingPoint.parse(threshold, model.outputs[0].prevalence)
        if point and point.kind != "fixed" and selection.checked_on == "generated probes":
            raise ExportError(f"a threshold by {point.kind} is chosen on memes: give them with --check")
        if point and (shortage := point.check(selection.truth)):
            raise ExportError(f"{shortage}. Give more memes with --check")
        return cls(model, selection, point)

    def settle(self, expected: ScoreTable) -> Model:
        """Choose the threshold if asked to, and otherwise look for one at which the model always gives one answer.

        An upstream head that was picked by AUROC alone can rank well and yet flag nothing, and its variants would all
        agree with it, so it is refused. `train` has judged its own models' thresholds, so those get only a warning.
        """
        if not expected.scored.any():
            raise ManifestError(f"no meme for the gate could be scored. The first: {expected.errors[0]}")
        model, truth = self.model, self.selection.truth
        scores = expected.scores[:, : len(main_outputs(model.outputs))]
        threshold, miss = self.point.meet(truth, scores) if self.point else (model.outputs[0].threshold, None)
        if miss:
            raise ExportError(miss)
        if truth is None and self.point and self.point.kind == "flag_rate":
            log.warning("The gate's memes have no labels, so the flag rate holds only if they are a sample of traffic")
        scores = scores[expected.scored]
        rate = (scores >= threshold).any(axis=1).mean()
        log.info("At threshold %g the model flags %.1f%% of the gate's %d memes", threshold, 100 * rate, len(scores))
        if truth is not None and (useless := describe_useless(truth[expected.scored], scores, threshold)):
            if not self.point and not model.trained_on:
                raise ExportError(useless)
            log.warning("On the gate's memes, %s", useless)
        return model.adjusted(threshold) if self.point else model
