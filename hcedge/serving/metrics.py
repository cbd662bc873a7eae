"""The service's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from hcedge.inference.prediction import Prediction
from hcedge.serving.service import Service

_SCORE_BUCKETS = [tenth / 10 for tenth in range(1, 11)]


class Metrics(Collector):
    """Counters that requests add to, and gauges that are read from the service at each scrape."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("hcedge_requests", "Calls that score memes, by status.", ["status"], registry=registry)
        self.decisions = Counter("hcedge_known_requests", "Calls of /v1/known.", ["status"], registry=registry)
        self.seconds = Histogram("hcedge_predict_seconds", "Time from a whole upload to its score.", registry=registry)
        self._flagged = Counter("hcedge_flagged", "Memes that were flagged.", registry=registry)
        self._matched = Counter("hcedge_matched", "Memes that matched a known meme.", ["label"], registry=registry)
        self._scores = Histogram("hcedge_score", "The scores given.", buckets=_SCORE_BUCKETS, registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, prediction: Prediction) -> None:
        self._scores.observe(prediction.score)
        self._flagged.inc(prediction.label)
        if prediction.match is not None:
            self._matched.labels(prediction.match.label).inc()

    def collect(self) -> Iterator[Metric]:
        service, classifier = self._service, self._service.model.classifier
        names = {"model": classifier.identity, "variant": classifier.variant, "device": classifier.device}
        yield InfoMetricFamily("hcedge_model", "The model that is serving.", names)
        yield CounterMetricFamily("hcedge_reloads", "Reloads that replaced the model.", service.reloads)
        yield CounterMetricFamily("hcedge_failed_reloads", "Reloads that kept the old model.", service.failed_reloads)
        for name, meaning, value in self._gauges():
            if value is not None:  # A figure that is not known yet must not read as 0.
                yield GaugeMetricFamily(f"hcedge_{name}", meaning, value)

    def _gauges(self) -> Iterator[tuple[str, str, float | None]]:
        model = self._service.model
        drift = model.drift.read()
        yield "pending", "Memes that were accepted and are not scored yet.", model.queue.pending
        yield "upload_bytes", "Bytes of the requests under way.", self._service.upload_bytes
        yield "drift", "Distance of recent memes from the bundle's export memes.", drift.distance
        yield "image_drift", "The same distance for the images alone.", drift.image_distance
        yield "text_drift", "The same distance for the captions alone.", drift.text_distance
        yield "drifted", "1 if the distance is past the limit.", None if drift.distance is None else drift.drifted
        yield "flag_rate", "Share of recent memes that were flagged.", drift.flag_rate
        yield "baseline_flag_rate", "Share of the export memes that were flagged.", drift.baseline_flag_rate
        yield "unread_share", "Share of recent memes with text that OCR could not read.", drift.unread_share
