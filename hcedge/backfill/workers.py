"""The code that each Ray actor runs."""

from typing import Any

import pyarrow as pa
import ray

from hcedge.backfill.shipping import Shipment
from hcedge.manifests.parquet import image_source
from hcedge.results.parquet import as_unicode, prediction_type


class ScoreMemes:
    """A callable class for `Dataset.map_batches`, with `batch_format="pyarrow"`. Each actor holds one `Classifier`.

    It replaces the image column with the struct `prediction`, whose fields are those of `Prediction`. A meme that
    cannot be scored has only its `error`.

    Args:
        shipment: The bundle and known memes, as `ship` returns them.
        image_column: The column of paths, bytes, or structs of `bytes` and `path`.
        caption_column: The column of captions. If this is None, or a cell is null, OCR reads the caption.
        options: Further arguments for `Classifier`, such as `threshold`. By default, `threads` is the actor's cores.
    """

    def __init__(
        self, shipment: Shipment, image_column: str = "image", caption_column: str | None = "text", **options: Any
    ) -> None:
        cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        self._classifier = shipment.open(**{"threads": max(int(cores), 1), "bulk": True, **options})
        self._image_column, self._caption_column = image_column, caption_column

    def __call__(self, batch: pa.Table) -> pa.Table:
        images = (image_source(_with_text_path(cell)) for cell in batch[self._image_column].to_pylist())
        captions = batch[self._caption_column] if self._caption_column else pa.nulls(len(batch))
        results = self._classifier.predict_many(zip(images, map(_decode_text, captions.to_pylist()), strict=True))
        rows = [as_unicode(result.to_dict()) for result in results]
        column = pa.array(rows, prediction_type(self._classifier.outputs))
        return batch.drop_columns(self._image_column).append_column("prediction", column)


def encode_text(text: str | None) -> bytes | None:
    """Encode a caption or path as bytes, because it can hold lone surrogates and Arrow's strings cannot."""
    return None if text is None else text.encode(errors="surrogatepass")


def _decode_text(cell: Any) -> Any:
    return cell.decode(errors="surrogatepass") if isinstance(cell, bytes) else cell


def _with_text_path(cell: Any) -> Any:
    return cell | {"path": _decode_text(cell.get("path"))} if isinstance(cell, dict) else cell
