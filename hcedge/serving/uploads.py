"""Taking a meme from a request, within bounds that hold while the body is still arriving."""

import sys
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

import python_multipart  # noqa: F401  Starlette would only notice at the first request that it is missing.
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from hcedge.errors import OverloadedError
from hcedge.serving.service import Service

_BYTES_PER_CHARACTER = 4  # The most that UTF-8 takes.
_FORM_BYTES = 1 << 16  # Room for the boundaries, the parts' headers and the short fields.
_LARGEST_BODIES_HELD = 4
_PARTS = 8  # More than any route takes, so that a stray part gets a message that names the right ones.


class Body:
    """One request's body. Bytes are counted and not connections, so a slow client holds no more than it has sent."""

    def __init__(self, request: Request, service: Service) -> None:
        self._request, self._service = request, service
        self._limits = service.model.classifier.preprocessor.limits
        self._text_bytes = _BYTES_PER_CHARACTER * self._limits.caption_characters + _FORM_BYTES
        self._largest = self._limits.file_megabytes * 1e6 + self._text_bytes
        self._size = 0

    def close(self) -> None:
        self._service.upload_bytes -= self._size

    async def form(self, names: Collection[str]) -> tuple[bytes, dict[str, str]]:
        """Return the bytes of the part `image`, and those of the named fields that came with it."""
        headers = self._request.headers
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "multipart/form-data":
            raise HTTPException(415, "send multipart/form-data, with the file `image` and the field `text`")
        async with aclosing(self._chunks()) as chunks:
            parser = _Parser(headers, chunks, max_files=_PARTS, max_fields=_PARTS, max_part_size=self._text_bytes)
            try:
                form = await parser.parse()
            except MultiPartException as error:
                raise HTTPException(400, error.message) from error
        try:
            if not parser.ended:
                raise HTTPException(400, "the multipart body has no closing boundary, so its last part may be cut off")
            return await _read(form, names)
        finally:
            await form.close()

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        self._check_size(int(self._request.headers.get("content-length", 0)))
        async for chunk in self._request.stream():
            self._size += len(chunk)
            self._service.upload_bytes += len(chunk)
            self._check_size(self._size)
            if self._service.upload_bytes > _LARGEST_BODIES_HELD * self._largest:
                raise OverloadedError("too many large uploads are under way")
            yield chunk

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            raise HTTPException(413, f"the upload is past the limit of {self._limits.file_megabytes:g} file megabytes")


class _Parser(MultiPartParser):
    """Starlette's parser silently drops a part that no boundary ends, so this one notes whether the body was whole."""

    spool_max_size = sys.maxsize  # Uploads are bounded in memory, and never touch the disk.
    ended = False

    def on_end(self) -> None:
        self.ended = True


async def _read(form: FormData, names: Collection[str]) -> tuple[bytes, dict[str, str]]:
    """Take the parts of a form. A misnamed or repeated part is refused, because what it holds would be ignored."""
    if len(form.multi_items()) != len(form) or set(form) - set(names) != {"image"}:
        listed = ", ".join(f"`{name}`" for name in names)
        raise HTTPException(422, f"send one part named `image`, at most one each of {listed}, and no others")
    if not isinstance(image := form["image"], UploadFile):
        raise HTTPException(422, "`image` must be an uploaded file (with curl, -F image=@FILE), not a path or URL")
    fields = {name: value for name, value in form.items() if isinstance(value, str)}
    if files := [name for name in names if name in form and name not in fields]:
        raise HTTPException(422, f"`{files[0]}` must be a plain field (with curl, --form-string), not a file")
    return await image.read(), fields
