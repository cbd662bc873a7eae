"""Scoring an archive on Ray Data, behind the `ray` extra."""

from hcedge.errors import needs_extra

with needs_extra("ray", "scoring on Ray"):
    from hcedge.backfill.cluster import connect
    from hcedge.backfill.job import Backfill
    from hcedge.backfill.shipping import Shipment, ship
    from hcedge.backfill.workers import ScoreMemes

__all__ = ["Backfill", "ScoreMemes", "Shipment", "connect", "ship"]
