"""One pass over a list of memes on a cluster, with the results in order on the driver."""

import itertools
import json
import logging
import math
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError

from hcedge.backfill.shipping import ship
from hcedge.backfill.workers import ScoreMemes, encode_text
from hcedge.errors import DeviceError, HcedgeError
from hcedge.host.progress import log, progress
from hcedge.inference.decisions import identity
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.parquet import ParquetMemes
from hcedge.results.rows import Row

_MOST_ROWS_PER_TASK = 256
_ACTORS_PER_READER = 32
_MOST_READING_TASKS = 10_000
_CORES_PER_GPU = 4
_ATTEMPTS = 4  # in a row that give nothing
_SCHEMA = pa.schema(
    {"id": pa.string(), "image": pa.struct({"bytes": pa.large_binary(), "path": pa.binary()}), "text": pa.binary()}
)


class Backfill:
    """An actor on each GPU of the connected cluster, or without GPUs one on each core. Options are `Classifier`'s."""

    def __init__(
        self,
        bundle: Path,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        target: str = "auto",
        actors: int | None = None,
        **options: Any,
    ) -> None:
        cores, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
        device = "cpu" if device == "auto" and not gpus else device
        self.shipment, self._options = ship(bundle, device, precision, target), options
        self._gpus = int(device != "cpu")
        self._cores = threads or (max(min(cores // max(gpus, 1), _CORES_PER_GPU), 1) if self._gpus else 1)
        room = min(cores // self._cores, gpus if self._gpus else cores)
        if not room:
            raise DeviceError(f"no actor for {device} on {self._cores} cores fits {cores} cores and {gpus} GPUs")
        self._actors = actors or room
        index = self.shipment.bundle
        self.outputs = index.outputs
        self.identity = identity(
            index.model.fingerprint, self.shipment.variant.name, index.outputs, index.preprocessing
        )

    def rows(self, memes: Manifest | ParquetMemes, done: int = 0) -> Iterator[Row]:
        """Each meme's row once and in order, after the first `done`."""
        log.info("Running %s on %d Ray actors", self.shipment.variant.name, self._actors)
        return iter(progress(self._persist(memes, done), self.shipment.variant.name, total=len(memes) - done))

    def _persist(self, memes: Manifest | ParquetMemes, done: int) -> Iterator[Row]:
        """When a worker is lost, a new pool goes on from the first row that has not arrived.

        Ray's own way is to restart the actor, whose rows wait for it. That is for ever if its node does not return.
        """
        failures = 0
        while done < len(memes):
            try:
                batches: Any = self._plan(memes, done).iter_batches(batch_format="pyarrow", batch_size=None)
                for row in (row for batch in batches for row in batch.to_pylist()):
                    fields = {field: value for field, value in row["prediction"].items() if value is not None}
                    yield {"id": json.loads(row["id"]), **fields}
                    done, failures = done + 1, 0
                return
            except RayError as error:
                cause, failures = str(error).strip().splitlines()[-1], failures + 1
                if failures == _ATTEMPTS:
                    raise HcedgeError(f"Ray could not go on after row {done}: {cause}") from error
                log.warning("Going on from row %d with new actors. %s", done + 1, cause)

    def _plan(self, memes: Manifest | ParquetMemes, done: int) -> "ray.data.Dataset":
        rows = min(math.ceil((len(memes) - done) / (4 * self._actors)), _MOST_ROWS_PER_TASK)
        parts = list(_remaining(memes.parts if isinstance(memes, ParquetMemes) else [memes], done))
        sample = _table(list(itertools.islice(memes, rows)))
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        listed = ray.data.from_items(parts, override_num_blocks=min(len(parts), _MOST_READING_TASKS))
        listed.context.enable_progress_bars = False
        listed.context.execution_options.preserve_order = True
        listed.context.target_max_block_size = sample.nbytes  # a block is one task, and by default 128 MB of paths
        # Only the driver's node is sure to have the list. Readers claim no core, because the actors hold them all.
        read = listed.map_batches(
            _read,  # type: ignore[arg-type]
            fn_args=[rows],
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=math.ceil(self._actors / _ACTORS_PER_READER)),
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        return read.map_batches(
            ScoreMemes,
            fn_constructor_args=[self.shipment],
            fn_constructor_kwargs=self._options,
            batch_size=rows,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=self._actors, max_size=self._actors),
            num_cpus=self._cores,
            num_gpus=self._gpus,
            max_restarts=0,
        )


def _remaining(parts: Iterable[Any], done: int) -> Iterator[Row]:
    """The lists that can be read on their own, each with how many of its memes to pass over."""
    for part in parts:
        if done < len(part):
            yield {"memes": pickle.dumps(part), "done": done}
        done = max(done - len(part), 0)


def _read(parts: pa.Table, rows: int) -> Iterator[pa.Table]:
    for part in parts.to_pylist():
        memes = itertools.islice(pickle.loads(part["memes"]), part["done"], None)
        while some := list(itertools.islice(memes, rows)):
            yield _table(some)


def _table(memes: Sequence[Meme]) -> pa.Table:
    def record(meme: Meme) -> Row:
        image = {"bytes": meme.image} if isinstance(meme.image, bytes) else {"path": encode_text(str(meme.image))}
        return {"id": json.dumps(meme.id), "image": image, "text": encode_text(meme.caption)}

    return pa.Table.from_pylist(list(map(record, memes)), _SCHEMA)
