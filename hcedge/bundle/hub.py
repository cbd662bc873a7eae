"""Bundles on a Hugging Face hub, which are named `hf://team/name` or `hf://team/name@revision`.

Such a name is passed around as the bundle's folder, and each file is fetched when it is first read. So only the
variant that runs is downloaded. Nothing else in the runtime uses the network.
"""

import os
import re
from pathlib import Path

from hcedge.errors import BundleError

_NAME = re.compile(r"hf:/+(?P<repository>[^@]*)(?:@(?P<revision>.+))?")  # A `Path` keeps only one of the slashes.

_commits: dict[Path, str] = {}


def is_on_hub(folder: str | os.PathLike[str]) -> bool:
    return bool(_NAME.fullmatch(Path(folder).as_posix()))


def local_path(folder: Path, name: str, *, latest: bool = False) -> Path:
    """Return where a file of a bundle is on this machine.

    `latest` asks the hub where the revision points now. Later files come from that commit, even if a branch moves.
    """
    if not (named := _NAME.fullmatch(folder.as_posix())):
        return folder / name
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    revision = named["revision"] if latest else _commits.get(folder, named["revision"])
    try:
        path = Path(hf_hub_download(named["repository"], name, revision=revision))
    except Exception as error:  # The errors of the hub, of its HTTP client and of the disk share no base class.
        raise BundleError(
            f"cannot fetch {name} from hf://{named['repository']}: {' '.join(str(error).split())}",
            remedy="The form is hf://team/name@revision. A private bundle needs HF_TOKEN",
        ) from error
    _commits[folder] = path.parents[name.count("/")].name
    return path


def is_within(path: Path, folder: Path) -> bool:
    """Tell whether a file stays in its bundle once links are followed. A hub's cache keeps the content in `blobs`."""
    homes = [folder := folder.resolve()]
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            homes += [parent.with_name("blobs"), parent.parent.with_name("blobs")]
    return any(map(path.resolve().is_relative_to, homes))
