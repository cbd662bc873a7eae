"""The HTTP service, behind the `serve` extra."""

from hcedge.errors import needs_extra

with needs_extra("serve", "the HTTP service"):
    from hcedge.serving.app import create_app
    from hcedge.serving.server import serve

__all__ = ["create_app", "serve"]
