"""The classifier: a bundle that is loaded on a device, with its thresholds and known memes."""

import os
from pathlib import Path

import numpy as np

from hcedge.arrays import Floats
from hcedge.backends import EngineOptions
from hcedge.backends.devices import Request, open_backend
from hcedge.bundle.baseline import unit_length
from hcedge.bundle.index import Bundle
from hcedge.host.progress import log
from hcedge.inference.decisions import Threshold, threshold_note, variant_fingerprint, with_threshold
from hcedge.inference.known import KnownMemes, Query, Space, decide, forget
from hcedge.inference.prediction import Prediction, unless_failed
from hcedge.inference.predictor import Inference, Predictor
from hcedge.inference.towers import Features
from hcedge.inputs.images import ImageSource
from hcedge.inputs.limits import Limits
from hcedge.inputs.preprocessing import PreparedMeme, Preprocessor


class Classifier(Predictor):
    """Scores memes with a bundle that `hcedge export` wrote. One instance serves any number of threads.

    Args:
        bundle: The bundle's folder.
        device: "tensorrt[:N]", "cuda[:N]", "cpu", or "auto" for the first of these that is present.
        precision: "fp32", "fp16", "int8", or "auto": FP16 on a GPU and INT8 on the CPU.
        threads: CPU threads. By default, as many as the process may use.
        threshold: The score from which a meme is flagged, in place of the bundle's. A number applies to every main
            output, and a mapping sets outputs by name.
        known: The file of known memes, whose decisions override the model.
        create_known: Whether to create that file if there has never been one. A deleted one is always an error.
        limits: Bounds on one meme's size.
        target: "nvidia" runs the GPU's graphs even on the CPU, to check them there.
        engine_options: The largest batch and the workspace of TensorRT engines.
        bulk: On the CPU, load only what `predict_many` needs for long lists. A lone call then gets one core.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        threshold: Threshold | None = None,
        known: str | os.PathLike[str] | None = None,
        create_known: bool = True,
        limits: Limits | None = None,
        target: str = "auto",
        engine_options: EngineOptions | None = None,
        bulk: bool = False,
    ) -> None:
        if threads is not None and threads < 1:
            raise ValueError("threads must be at least 1")
        folder, limits = Path(bundle), limits or Limits()
        self.bundle = Bundle.read(folder)
        outputs = with_threshold(self.bundle.outputs, threshold)
        self._folder = folder
        request = Request(folder, self.bundle, precision, target, threads, engine_options or EngineOptions(), bulk)
        self.device, variant, backend = open_backend(request, device)
        preprocessor = Preprocessor.for_variant(folder, self.bundle, variant, backend, limits, threads)
        self.known = None if known is None else KnownMemes(known, self.space, preprocessor, create=create_known)
        if self.known and self.known.created:
            log.warning("There was no file of known memes at %s, so an empty one was created", known)
        self.precision = variant.precision
        self.tolerances = variant.parity.tolerances
        self.threshold_note = threshold_note(outputs, variant)
        """A warning if the threshold is not the one that the bundle's figures were taken at, and otherwise None."""
        if self.threshold_note:
            log.warning("%s", self.threshold_note)
        fingerprint = variant_fingerprint(self.bundle, variant, limits)
        super().__init__(variant.name, preprocessor, backend, outputs, fingerprint, self.known)

    @property
    def space(self) -> Space:
        """The feature space in which this classifier's known memes are compared."""
        model = self.bundle.model
        return Space(model.backbone, model.towers_fingerprint, _common_direction(self._folder, self.bundle))

    def remember(
        self,
        image: ImageSource,
        caption: str | None = None,
        *,
        label: int,
        id: str | int | None = None,
        moderator: str | None = None,
        reason: str | None = None,
        source: str | None = None,
    ) -> str:
        """Block (label 1) or allow (label 0) a meme from the next call on, in every process that uses the file.

        The id is returned once the decision is on the disk. By default it is derived from the meme. `source` says
        where the meme came from, and by default is the image's path.
        """
        known = self.require_known()
        if source is None and isinstance(image, str | os.PathLike):
            source = os.fspath(image)
        query = self.query(self.submit(image, caption).result())
        event, evidence = decide(query, label, id, moderator=moderator, reason=reason, source=source)
        known.remember([(event, evidence)])
        return event.id

    def forget(self, *ids: str | int, moderator: str | None = None, reason: str | None = None) -> list[str]:
        """Take back and erase the decisions with these ids, and return the ids that were there."""
        return forget(ids, self.require_known().path, moderator=moderator, reason=reason)

    def query(self, inference: Inference) -> Query:
        """Return a meme that has been through the towers as known memes take it, or raise why it has not."""
        if inference.meme is None or inference.features is None:
            unless_failed(inference.prediction)
        assert inference.meme is not None and inference.features is not None
        return Query(inference.meme, inference.features, self.preprocessor)

    def examine(self, image: ImageSource, caption: str | None) -> tuple[PreparedMeme, Features, Prediction]:
        """Score one meme as `predict` does, and also return the towers' inputs and outputs."""
        inference = self.submit(image, caption).result()
        prediction = unless_failed(inference.prediction)
        assert inference.meme is not None and inference.features is not None
        return inference.meme, inference.features, prediction

    def require_known(self) -> KnownMemes:
        """Return the file of known memes, or raise a `ValueError` if this classifier has none."""
        if self.known is None:
            raise ValueError("this classifier has no file of known memes: create it with known=FILE")
        return self.known


def _common_direction(folder: Path, bundle: Bundle) -> Floats:
    """Return the direction of the export memes' mean features, or of the probes' for a bundle without a baseline."""
    if bundle.baseline is not None:
        return unit_length(np.array(bundle.baseline.image.mean, np.float32))
    with np.load(bundle.probes.verify(folder), allow_pickle=False) as probes:
        return unit_length(unit_length(probes[bundle.variants[0].graphs["image"].probes["features"]]).mean(axis=0))
