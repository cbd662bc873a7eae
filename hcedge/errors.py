"""The errors that hcedge raises on purpose. Each message names the cause and the way forward."""

from collections.abc import Iterator
from contextlib import contextmanager


class HcedgeError(Exception):
    """The base class of all of hcedge's own errors.

    `remedy` is for whoever runs hcedge. A remote caller cannot act on it, and is told only the `fault`.
    """

    exit_status = 2
    code = "wrong_call"
    """A stable name for this kind of failure, which a program can act on."""
    remedy: str | None = None

    def __init__(self, fault: str, *, code: str | None = None, remedy: str | None = None) -> None:
        super().__init__(fault)
        self.code, self.remedy = code or self.code, remedy

    @property
    def fault(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.fault}. {self.remedy}" if self.remedy else self.fault


class InputError(HcedgeError, ValueError):
    """One meme cannot be scored. Other memes are not affected."""

    code = "bad_image"
    exit_status = 1


class UnreadTextError(InputError):
    """An image has lettering that OCR cannot read, so scoring it as if it had no text would be wrong."""

    code = "unread_text"
    picture_score: float | None = None
    """The score of the picture alone, which was too low to flag the meme."""


class ManifestError(HcedgeError, ValueError):
    """A list of memes is malformed, or unfit for the job."""

    code = "bad_manifest"


class BundleError(HcedgeError):
    """A bundle is damaged, incomplete or too new."""

    code = "bad_bundle"


class KnownError(HcedgeError):
    """The file of known memes is damaged, too new, or made with another backbone."""

    code = "bad_known_file"


class DeviceError(HcedgeError):
    """The device asked for cannot run the bundle."""

    code = "device_fault"


class UnavailableError(DeviceError):
    """The device, its software or a variant for it is absent, as opposed to faulty."""


class OutOfMemoryError(DeviceError):
    """The device has too little memory for the model or the batch."""

    code = "out_of_memory"


class InferenceError(DeviceError):
    """The model failed on a valid meme, so the fault is not the meme's."""

    code = "server_fault"
    exit_status = 1


class OverloadedError(HcedgeError):
    """Too much work is waiting. The same call may succeed shortly."""

    code = "overloaded"


class MissingExtraError(ImportError, HcedgeError):
    """An optional dependency is not installed."""

    code = "missing_extra"


def install_command(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a clone of hcedge'


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into an error that names the install command."""
    try:
        yield
    except (ModuleNotFoundError, MissingExtraError) as error:
        message = f"{purpose} needs {error.name}, which is not installed: {install_command(extra)}"
        raise MissingExtraError(message, name=error.name) from error
