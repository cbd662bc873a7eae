"""The errors that hcedge raises on purpose. Each message names the cause and the way forward."""

from collections.abc import Iterator
from contextlib import contextmanager


class HcedgeError(Exception):
    """The base class of all of hcedge's own errors."""

    exit_status = 2


class InputError(HcedgeError, ValueError):
    """One meme cannot be scored. Other memes are not affected."""

    exit_status = 1


class UnreadTextError(InputError):
    """An image has lettering that OCR cannot read, so scoring it as if it had no text would be wrong."""


class ManifestError(HcedgeError, ValueError):
    """A list of memes is malformed, or unfit for the job."""


class BundleError(HcedgeError):
    """A bundle is damaged, incomplete or too new."""


class KnownError(HcedgeError):
    """The file of known memes is damaged, too new, or made with another backbone."""


class DeviceError(HcedgeError):
    """The device asked for cannot run the bundle."""


class UnavailableError(DeviceError):
    """The device, its software or a variant for it is absent, as opposed to faulty."""


class OutOfMemoryError(DeviceError):
    """The device has too little memory for the model or the batch."""


class InferenceError(DeviceError):
    """The model failed on a valid meme, so the fault is not the meme's."""

    exit_status = 1


class OverloadedError(HcedgeError):
    """Too much work is waiting. The same call may succeed shortly."""


class MissingExtraError(ImportError, HcedgeError):
    """An optional dependency is not installed."""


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
