"""Reading a request's body, within bounds that hold while it is still arriving."""

import asyncio
import codecs
import sys
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
import pybase64
import python_multipart  # noqa: F401  Starlette would only notice at the first request that it is missing.
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from hcedge.errors import OverloadedError
from hcedge.serving.refusals import RequestError
from hcedge.serving.service import Service

_Parsed = TypeVar("_Parsed")

_BYTES_PER_CHARACTER = 4  # The most that UTF-8 takes.
_FORM_BYTES = 1 << 16  # Room for the boundaries, the parts' headers and the short fields.
_BASE64_GROWTH = 1.4  # Base64 takes 4/3 of the file, and some writers add line breaks or escape each slash.
_LARGEST_BODIES_HELD = 4
_PARTS = 16  # More than any route takes, so that a stray part gets a message that names it.
_INFLATED_BYTES = 1 << 18  # Other requests get a turn after each piece of this size.
_MESSAGE_CHARACTERS = 200


class Body:
    """One request's body. Bytes are counted and not connections, so a slow client holds no more than it has sent."""

    def __init__(self, request: Request, service: Service) -> None:
        self._request, self._service = request, service
        self.limits = service.model.classifier.preprocessor.limits
        self._file_bytes = self.limits.file_megabytes * 1e6
        self._text_bytes = _BYTES_PER_CHARACTER * self.limits.caption_characters + _FORM_BYTES
        self._held = 0

    def close(self) -> None:
        self._service.upload_bytes -= self._held

    async def read(self, *, in_base64: bool = False) -> bytes:
        async with aclosing(self._chunks(_BASE64_GROWTH if in_base64 else 1)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def form(self) -> tuple[bytes, list[tuple[str, str]]]:
        """Return the bytes of the part `image`, and the plain fields that came with it."""
        async with aclosing(self._chunks(1)) as chunks:
            parser = _Parser(
                self._request.headers, chunks, max_files=_PARTS, max_fields=_PARTS, max_part_size=self._text_bytes
            )
            try:
                form = await parser.parse()
            except MultiPartException as error:
                raise RequestError(400, error.message) from error
        try:
            if not parser.ended:
                raise RequestError(400, "the multipart body has no closing boundary, so its last part may be cut off")
            if len(images := form.getlist("image")) != 1:
                raise RequestError(422, "send one part named `image`")
            if not isinstance(images[0], UploadFile):
                raise RequestError(
                    422, "`image` must be an uploaded file (with curl, -F image=@FILE), not a path or URL"
                )
            fields = [(name, value) for name, value in form.multi_items() if isinstance(value, str)]
            if len(fields) + 1 < len(form.multi_items()):
                raise RequestError(422, "every part but `image` must be a plain field (with curl, --form-string)")
            return await images[0].read(), fields
        finally:
            await form.close()

    def parse(self, text: bytes, kind: type[_Parsed]) -> _Parsed:
        """Parse JSON. Millions of tiny values would take far more memory than their text, so commas are bounded too."""
        if np.count_nonzero(np.frombuffer(text, np.uint8) == ord(",")) > self._text_bytes:  # `count` takes 1 ms a MB.
            raise RequestError(413, "the JSON holds too many values")
        with _checked():
            return msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=kind)

    def file_in(self, text: str) -> bytes:
        """Decode an image that is written in base64, bare or as a data: URL."""
        encoded = text.partition(",")[2] if text.startswith("data:") else text
        try:
            file = _from_base64(encoded)
        except ValueError:
            fault = "an image must be in standard base64, bare or in a data: URL. The server opens no path or URL"
            raise RequestError(422, fault) from None
        self._check_size(len(file), self._file_bytes)
        return file

    async def _chunks(self, growth: float) -> AsyncGenerator[bytes, None]:
        headers, largest, sent = self._request.headers, growth * self._file_bytes + self._text_bytes, 0
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise RequestError(415, "the Content-Encoding may be gzip or deflate")
        inflater = None if encoding == "identity" else zlib.decompressobj(32 + zlib.MAX_WBITS)  # This reads both.
        self._check_size(int(headers.get("content-length", 0)), largest)
        async for chunk in self._request.stream():
            self._check_size(sent := sent + len(chunk), largest)
            if inflater is None:
                yield self._hold(chunk, largest)
                continue
            with _checked():
                while piece := inflater.decompress(inflater.unconsumed_tail + chunk, _INFLATED_BYTES):
                    chunk = b""
                    yield self._hold(piece, largest)
                    await asyncio.sleep(0)
            if inflater.unused_data:
                raise RequestError(400, "the body goes on after the end of its compressed data")
        if inflater and not inflater.eof:
            raise RequestError(400, "the compressed body is cut off")

    def _hold(self, chunk: bytes, largest: float) -> bytes:
        self._held += len(chunk)
        self._service.upload_bytes += len(chunk)
        self._check_size(self._held, largest)
        if self._service.upload_bytes > _LARGEST_BODIES_HELD * (self._file_bytes + self._text_bytes):
            raise OverloadedError("too many large uploads are under way")
        return chunk

    def _check_size(self, size: int, largest: float) -> None:
        if size > largest:
            fault = f"the upload is past the limit of {self.limits.file_megabytes:g} file megabytes"
            raise RequestError(413, fault, remedy="Raise the limit file_megabytes to allow it")


class _Parser(MultiPartParser):
    """Starlette's parser silently drops a part that no boundary ends, so this one notes whether the body was whole."""

    spool_max_size = sys.maxsize  # Uploads are bounded in memory, and never touch the disk.
    ended = False

    def on_end(self) -> None:
        self.ended = True


def typed(fields: list[tuple[str, Any]], kind: type[_Parsed]) -> _Parsed:
    """Check the fields of a form or a query. A repeated one is refused, because one of its values would be ignored."""
    if len(named := dict(fields)) < len(fields):
        raise RequestError(422, "send at most one of each field, in the body or in the query")
    with _checked():
        return msgspec.convert(named, kind, strict=False)


def _from_base64(text: str) -> bytes:
    """The standard library takes longer for an ordinary meme than all the rest of a request's handling."""
    with suppress(ValueError):
        return pybase64.b64decode(text, validate=True)
    return pybase64.b64decode(text, padded=False, ignorechars=b"= \r\n")  # This is ten times slower.


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise RequestError(422, f"a field is wrong: {str(error)[:_MESSAGE_CHARACTERS]}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, zlib.error) as error:
        raise RequestError(400, f"the body cannot be read: {error}") from None
