"""The adapters. Each turns one protocol's requests into memes, and predictions into its answers."""

from hcedge.serving.protocols import known, moderations, native, open_inference

ROUTES = [*native.ROUTES, *known.ROUTES, *moderations.ROUTES, *open_inference.ROUTES]
