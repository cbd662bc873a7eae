"""One pass over a list of memes on a cluster, with the results in order on the driver."""

import gc
import itertools
import json
import logging
import math
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError

from hcedge.backends.devices import Request
from hcedge.backfill.cluster import last_line
from hcedge.backfill.placement import NODE_ID, place
from hcedge.backfill.shipping import ship
from hcedge.backfill.workers import ScoreMemes, encode_text
from hcedge.bundle.index import Bundle
from hcedge.errors import HcedgeError
from hcedge.host.progress import log, progress
from hcedge.inference.decisions import Threshold, bundle_identity, threshold_note, with_threshold
from hcedge.inputs.limits import Limits
from hcedge.manifests import Manifest, Meme
from hcedge.manifests.parquet import ParquetMemes
from hcedge.results.rows import Row

_MOST_ROWS_PER_CPU_TASK = 256
_MOST_ROWS_PER_GPU_TASK = 4096  # A GPU's pipeline drains at the end of each task, so its tasks must be long.
_MOST_BYTES_PER_TASK = 256_000_000  # Images that are embedded in the list travel with their task.
_TASKS_PER_ACTOR = 4  # A short list is still cut this finely, so that the actors finish together.
_ACTORS_PER_READER = 32
_MOST_READING_TASKS = 10_000
_ATTEMPTS = 4  # The job stops when this many pools of actors in a row give no row.
_SCHEMA = pa.schema(
    {"id": pa.string(), "image": pa.struct({"bytes": pa.large_binary(), "path": pa.binary()}), "text": pa.binary()}
)


class Backfill:
    """Scores a list of memes on the connected cluster, with an actor on each usable GPU or else on each core.

    The arguments are those of `Classifier`, and `threads` is the number of cores for each actor.

    Args:
        actors: How many actors to start. By default, as many as fit.
        known: The workers get this file's decisions as they are now, and do not see later ones.
    """

    def __init__(
        self,
        bundle: Path,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        *,
        target: str = "auto",
        actors: int | None = None,
        threshold: Threshold | None = None,
        known: str | os.PathLike[str] | None = None,
        limits: Limits | None = None,
        **options: Any,
    ) -> None:
        index = Bundle.read(bundle)
        self.outputs = with_threshold(index.outputs, threshold)
        self.placement = place(Request(Path(bundle), index, precision, target, threads), device)
        self.shipment = ship(bundle, self.placement.device, precision, target, known=known)
        self.identity = bundle_identity(self.shipment.bundle, self.shipment.variant, threshold, limits)
        if note := threshold_note(self.outputs, self.shipment.variant):
            log.warning("%s", note)
        self._actors = actors or self.placement.actors
        self._options = options | {"threshold": threshold, "limits": limits}

    def known_digest(self) -> str:
        return self.shipment.known_digest

    def rows(self, memes: Manifest | ParquetMemes, done: int = 0) -> Iterator[Row]:
        """Yield each meme's row once and in order, after skipping the first `done`."""
        log.info("Running %s on %d Ray actors", self.shipment.variant.name, self._actors)
        return iter(progress(self._persist(memes, done), self.shipment.variant.name, total=len(memes) - done))

    def _persist(self, memes: Manifest | ParquetMemes, done: int) -> Iterator[Row]:
        """When a worker is lost, start a new pool of actors from the first row that has not arrived.

        Ray itself would restart the actor and keep its rows waiting, which is for ever if its node does not return.
        """
        failures = 0
        while done < len(memes):
            try:
                for row in self._attempt(memes, done):
                    yield row
                    done, failures = done + 1, 0
                return
            except RayError as error:
                cause, failures = last_line(error), failures + 1
                if failures == _ATTEMPTS:
                    raise HcedgeError(f"Ray could not go on after row {done}: {cause}") from error
                log.warning("Going on from row %d with new actors. %s", done + 1, cause)
            gc.collect()  # The failed pool's surviving actors keep their cores until Ray's reference cycles are freed.

    def _attempt(self, memes: Manifest | ParquetMemes, done: int) -> Iterator[Row]:
        batches: Any = self._plan(memes, done).iter_batches(batch_format="pyarrow", batch_size=None)
        for row in (row for batch in batches for row in batch.to_pylist()):
            fields = {field: value for field, value in row["prediction"].items() if value is not None}
            yield {"id": json.loads(row["id"]), **fields}

    def _plan(self, memes: Manifest | ParquetMemes, done: int) -> "ray.data.Dataset":
        most = _MOST_ROWS_PER_GPU_TASK if self.placement.gpus else _MOST_ROWS_PER_CPU_TASK
        sample = _first_task(memes, min(math.ceil((len(memes) - done) / (_TASKS_PER_ACTOR * self._actors)), most))
        rows = len(sample)
        parts = list(_remaining(memes.parts if isinstance(memes, ParquetMemes) else [memes], done))
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        listed = ray.data.from_items(parts, override_num_blocks=min(len(parts), _MOST_READING_TASKS))
        listed.context.enable_progress_bars = False
        listed.context.execution_options.preserve_order = True
        listed.context.target_max_block_size = sample.nbytes  # Ray's default would put 128 MB of paths in one task.
        # Only the driver's node is sure to have the list. Readers claim no core, because the actors hold them all.
        read = listed.map_batches(
            _read,  # type: ignore[arg-type]
            fn_args=[rows],
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=math.ceil(self._actors / _ACTORS_PER_READER)),
            num_cpus=0,
            label_selector={NODE_ID: ray.get_runtime_context().get_node_id()},
        )
        return read.map_batches(
            ScoreMemes,
            fn_constructor_args=[self.shipment],
            fn_constructor_kwargs=self._options,
            batch_size=rows,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=self._actors, max_size=self._actors),
            num_cpus=self.placement.cores,
            num_gpus=self.placement.gpus,
            label_selector=self.placement.labels,
            max_restarts=0,
        )


def _first_task(memes: Iterable[Meme], most_rows: int) -> pa.Table:
    """Return as many of the first memes as one task should hold. Every task then gets that many."""
    taken, held = [], 0
    for meme in itertools.islice(memes, most_rows):
        taken.append(meme)
        held += len(meme.image) if isinstance(meme.image, bytes) else 0
        if held > _MOST_BYTES_PER_TASK:
            break
    return _table(taken)


def _remaining(parts: Iterable[Any], done: int) -> Iterator[Row]:
    """Yield the parts of the list that have memes left to score, each with how many of its memes to skip."""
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
