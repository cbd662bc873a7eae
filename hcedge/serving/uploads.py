"""Taking a meme from a request, within bounds that hold while the body is still arriving."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import python_multipart  # noqa: F401  Starlette would only notice at the first request that it is missing.
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from hcedge.errors import OverloadedError
from hcedge.inputs.limits import Limits

_BYTES_PER_CHARACTER = 4  # The most that UTF-8 takes.
_FORM_BYTES = 1 << 16  # Room for the boundaries, the parts' headers and the short fields.
_LARGEST_BODIES_HELD = 4
_MOST_PARTS = 8  # More than any route takes, so that a stray part gets a message that names the right ones.


@dataclass(frozen=True)
class Upload:
    """The bytes of the part `image`, and the plain fields that came with it."""

    image: bytes
    fields: dict[str, str]


class Uploads:
    """Reads request bodies. It counts bytes and not connections, so a slow client holds no more than it has sent."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._text_bytes = _BYTES_PER_CHARACTER * limits.caption_characters + _FORM_BYTES
        self._largest = limits.file_megabytes * 1e6 + self._text_bytes
        self.held_bytes = 0

    @asynccontextmanager
    async def receive(self, request: Request, fields: Collection[str]) -> AsyncIterator[Upload]:
        """Read an image and any of the named fields. Their bytes count as held until the block ends."""
        received = 0

        async def metered() -> AsyncGenerator[bytes, None]:
            nonlocal received
            async for chunk in request.stream():
                received += len(chunk)
                self.held_bytes += len(chunk)
                self._check_size(received)
                if self.held_bytes > _LARGEST_BODIES_HELD * self._largest:
                    raise OverloadedError("too many large uploads are under way")
                yield chunk

        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "multipart/form-data":
            raise HTTPException(415, "send multipart/form-data, with the file `image` and the field `text`")
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            yield await self._parse(request, metered(), fields)
        finally:
            self.held_bytes -= received

    async def _parse(self, request: Request, body: AsyncGenerator[bytes, None], fields: Collection[str]) -> Upload:
        parser = _Parser(
            request.headers, body, max_files=_MOST_PARTS, max_fields=_MOST_PARTS, max_part_size=self._text_bytes
        )
        try:
            async with aclosing(body):
                form = await parser.parse()
        except MultiPartException as error:
            raise HTTPException(400, error.message) from error
        try:
            if not parser.ended:
                raise HTTPException(400, "the multipart body has no closing boundary, so its last part may be cut off")
            return await _read(form, fields)
        finally:
            await form.close()

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            limit = self._limits.file_megabytes
            raise HTTPException(413, f"the upload is past the limit of {limit:g} file megabytes")


class _Parser(MultiPartParser):
    """Starlette's parser silently drops a part that no boundary ends, so this one notes whether the body was whole."""

    spool_max_size = sys.maxsize  # Uploads are bounded in memory, and never touch the disk.
    ended = False

    def on_end(self) -> None:
        self.ended = True


async def _read(form: FormData, names: Collection[str]) -> Upload:
    """Take the parts of a form. A misnamed or repeated part is refused, because what it holds would be ignored."""
    if len(form.multi_items()) != len(form) or set(form) - set(names) != {"image"}:
        listed = ", ".join(f"`{name}`" for name in names)
        raise HTTPException(422, f"send one part named `image`, at most one each of {listed}, and no others")
    if not isinstance(image := form["image"], UploadFile):
        raise HTTPException(422, "`image` must be an uploaded file (with curl, -F image=@FILE), not a path or URL")
    fields = {name: value for name, value in form.items() if isinstance(value, str)}
    if files := [name for name in names if name in form and name not in fields]:
        raise HTTPException(422, f"`{files[0]}` must be a plain field (with curl, --form-string), not a file")
    return Upload(await image.read(), fields)
