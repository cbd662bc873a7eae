"""Known memes: moderators' decisions, which override the model for a meme and its edited copies."""

from hcedge.inference.known.evidence import Query
from hcedge.inference.known.exchange import export_known, import_known
from hcedge.inference.known.memes import KnownMemes, Neighbour, decide, forget
from hcedge.inference.known.record import Event, Space, snapshot

__all__ = [
    "Event",
    "KnownMemes",
    "Neighbour",
    "Query",
    "Space",
    "decide",
    "export_known",
    "forget",
    "import_known",
    "snapshot",
]
