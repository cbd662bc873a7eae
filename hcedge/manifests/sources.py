"""Telling which kind of list a path names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hcedge.errors import ManifestError
from hcedge.host.progress import log
from hcedge.inputs import images
from hcedge.manifests import Columns, Manifest, Meme, is_passed_over


class MemeList(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Meme]: ...


def list_memes(
    path: Path, caption: str | None = None, columns: Columns | None = None, output: Path | None = None
) -> MemeList:
    """Open a manifest, a folder of images, a Parquet file or folder, or one image with its caption.

    `output` is the file that the results will go to. It is not part of the list, even if it lies in the folder.
    """
    if caption is not None and (path.is_dir() or path.suffix in (".jsonl", ".json", ".csv", ".tsv", ".parquet")):
        raise ManifestError("--text is the caption of one image, and MEMES is a manifest or folder.")
    if path.suffix.lower() == ".parquet" or any(not is_passed_over(file, output) for file in path.glob("*.parquet")):
        from hcedge.manifests.parquet import ParquetMemes

        return ParquetMemes(path, columns, output)
    if caption is not None or images.is_image(path):
        return [Meme(str(path), path, caption)]
    manifest = Manifest(path, columns, output=output)
    if problem := manifest.describe_missing_images():
        log.warning("It seems that %s", problem)
    return manifest
