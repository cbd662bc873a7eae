"""Taking a meme from a request, within bounds that hold while the body is still arriving."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import python_multipart  # noqa: F401  Starlette would miss it only at the first request
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from hcedge.errors import OverloadedError
from hcedge.inputs.limits import Limits

_FORM_BYTES = 1 << 16  # boundaries and the parts' headers
_LARGEST_BODIES_HELD = 4


class Uploads:
    """Counts bytes and not connections, so a slow client holds no more than it has sent."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._text_bytes = 4 * limits.caption_characters + _FORM_BYTES
        self._largest = limits.file_megabytes * 1e6 + self._text_bytes
        self.held_bytes = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[tuple[bytes, str | None]]:
        """The image and the caption, which count as held until the block ends."""
        received = 0

        async def metered() -> Message:
            nonlocal received
            message = await request.receive()
            size = len(message.get("body", b""))
            received += size
            self.held_bytes += size
            self._check_size(received)
            if self.held_bytes > _LARGEST_BODIES_HELD * self._largest:
                raise OverloadedError("too many large uploads are under way")
            return message

        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise HTTPException(415, "send multipart/form-data, with the file `image` and the field `text`")
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with Request(request.scope, metered).form(
                max_files=2, max_fields=2, max_part_size=self._text_bytes
            ) as form:
                pair = await _read(form)
            yield pair
        finally:
            self.held_bytes -= received

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            limit = self._limits.file_megabytes
            raise HTTPException(413, f"the upload is past the limit of {limit:g} file megabytes")


async def _read(form: FormData) -> tuple[bytes, str | None]:
    """A misnamed or repeated part is refused, because what it holds would go unscored."""
    if sorted(name for name, _ in form.multi_items()) not in (["image"], ["image", "text"]):
        raise HTTPException(422, "send one part named `image`, at most one named `text`, and no others")
    image, text = form["image"], form.get("text")
    if not isinstance(image, UploadFile):
        raise HTTPException(422, "`image` must be an uploaded file (with curl, -F image=@FILE), not a path or URL")
    if isinstance(text, UploadFile):
        raise HTTPException(422, "`text` must be a plain field (with curl, --form-string text=CAPTION), not a file")
    return await image.read(), text
