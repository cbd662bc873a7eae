"""Known memes: moderators' decisions, which override the model for a meme and its edited copies."""

from hcedge.inference.known.memes import Decision, KnownMemes, Neighbour, forget
from hcedge.inference.known.record import Space, snapshot

__all__ = ["Decision", "KnownMemes", "Neighbour", "Space", "forget", "snapshot"]
