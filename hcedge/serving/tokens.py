"""Who may call which route."""

import base64
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from hcedge.serving.refusals import RequestError

Access = Literal["anyone", "client", "moderator"]


@dataclass(frozen=True)
class Tokens:
    """The moderator's token opens every route. If there is none, so does the client's."""

    client: str | None = field(repr=False)
    moderator: str | None = field(repr=False)

    def __post_init__(self) -> None:
        for name, token in (("token", self.client), ("moderator token", self.moderator)):
            if token is not None and not re.fullmatch(r"[!-~]+", token):
                raise ValueError(f"the {name} must be one word of ASCII, and not empty")
        if self.moderator is not None and self.moderator == self.client:
            raise ValueError("the moderator token must differ from the token")

    def needed_for(self, access: Access) -> str | None:
        return {"anyone": None, "client": self.client, "moderator": self.moderator or self.client}[access]

    def check(self, access: Access, authorization: str) -> None:
        """Refuse a request unless its header `Authorization` gives it this access."""
        if (needed := self.needed_for(access)) is None:
            if access == "moderator":
                raise RequestError(403, "this server does not open its known memes", remedy="Give the server a token")
            return
        given = _token_in(authorization)
        held = [
            token for token in (self.client, self.moderator) if token and secrets.compare_digest(given, token.encode())
        ]
        if not held:
            raise RequestError(401, "the token is missing or wrong: send the header `Authorization: Bearer TOKEN`")
        if access == "moderator" and needed not in held:
            raise RequestError(403, "known memes need the moderator token")


def _token_in(authorization: str) -> bytes:
    """A hook that is set up by its URL alone, as pict-rs's is, can send a token only as that URL's password."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode() if scheme.lower() == "bearer" else b""
