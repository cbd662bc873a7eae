"""The service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from hcedge.inference.asynchronous import AsyncClassifier
from hcedge.serving.uploads import Uploads


class Metrics:
    def __init__(self, classifier: AsyncClassifier, uploads: Uploads) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("hcedge_requests", "Calls of /v1/predict, by status.", ["status"], registry=registry)
        self.seconds = Histogram("hcedge_predict_seconds", "From a whole upload to its score.", registry=registry)
        self.flagged = Counter("hcedge_flagged", "Memes that were flagged.", registry=registry)
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self.scores = Histogram("hcedge_score", "The scores given.", buckets=tenths, registry=registry)
        pending = Gauge("hcedge_pending", "Memes accepted and not yet scored.", registry=registry)
        pending.set_function(lambda: classifier.pending)
        held = Gauge("hcedge_upload_bytes", "Bytes of the requests under way.", registry=registry)
        held.set_function(lambda: uploads.held_bytes)
        ProcessCollector(registry=registry)
