import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hcedge.backends import Backend, PaddedBatch
from hcedge.backends.batching import bucketed_shapes, run_rows
from hcedge.backends.probes import probe_errors
from hcedge.bundle.graphs import Axis, Signature, Tensor

BUCKETS = (4, 16, 40)


class Summing(Backend):
    """A backend whose one graph sums each row, and which records the shapes that it was given."""

    def __init__(self, max_batch):
        tensors = {"values": Tensor("int32", ("length",))}, {"sum": Tensor("int32")}
        self.signatures = {"sum": Signature(*tensors, cpu_run_size=64, axes={"length": Axis(1, 8, BUCKETS)})}
        self.max_batch, self.shapes = max_batch, []

    def submit(self, name, batch):
        self.shapes.append((values := batch.arrays()["values"]).shape)
        return lambda: {"sum": values.sum(axis=1)}


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=40), max_size=30), st.sampled_from([None, 1, 5, 8]))
def test_rows_come_back_in_order_from_batches_that_the_backend_takes(rows, max_batch):
    backend = Summing(max_batch)
    assert run_rows(backend, "sum", {"values": list(map(np.array, rows))})["sum"] == list(map(sum, rows))
    if max_batch:
        assert all(batch in (1, 2, 4, max_batch) and length in BUCKETS for batch, length in backend.shapes)
        assert len(backend.shapes) == -(-len(rows) // max_batch)
    else:
        assert all(batch * length <= 64 for batch, length in backend.shapes)
        assert sum(batch for batch, _ in backend.shapes) == len(rows)


class Pooling(Backend):
    """A backend whose one graph gives a value for each pixel of a page, as a detector might."""

    def __init__(self, max_batch):
        side = Axis(2, 4, (4, 8), padding_matters=True)
        tensors = {"page": Tensor("uint8", ("height", "width"))}, {"map": Tensor("int32", ("height", "width"))}
        self.signatures = {"pool": Signature(*tensors, 1, {"height": side, "width": side}, max_batch=2)}
        self.max_batch, self.shapes = max_batch, []

    def submit(self, name, batch):
        self.shapes.append({"page": (page := batch.arrays()["page"]).shape})
        result = 2 * page.astype(np.int32)
        assert self.signatures["pool"].output_shapes(self.shapes[-1]) == {"map": result.shape}
        return lambda: {"map": result}


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), max_size=9), st.sampled_from([None, 128]))
def test_a_graph_with_two_axes_gets_only_its_own_few_shapes(halves, max_batch):
    backend, random = Pooling(max_batch), np.random.default_rng(0)
    pages = [random.integers(1, 256, (2 * height, 2 * width), np.uint8) for height, width in halves]
    for page, found in zip(pages, run_rows(backend, "pool", {"page": pages})["map"], strict=True):
        expected = np.zeros_like(found)
        expected[: len(page), : page.shape[1]] = 2 * page.astype(int)
        assert np.array_equal(found, expected)
    if max_batch:
        allowed = bucketed_shapes(backend.signatures["pool"], max_batch)
        assert len(allowed) == 8
        assert all(shapes in allowed for shapes in backend.shapes)


def test_probes_warm_every_shape_and_count_the_discrete_outputs_that_differ():
    backend, pages = Pooling(128), np.random.default_rng(0).integers(1, 200, (3, 4, 8), np.uint8)
    arrays, names = (
        {"page": pages, "map": 2 * pages.astype(np.int32)},
        {"pool": {"page": "page", "map": "map"}},
    )
    assert probe_errors(backend, arrays, names) == {"pool": 0}
    assert all(shapes in backend.shapes for shapes in bucketed_shapes(backend.signatures["pool"], 128))
    arrays["map"][1, 0, 0] += 50
    assert probe_errors(backend, arrays, names) == {"pool": 1 / 32}


def test_a_reused_buffer_keeps_nothing_of_the_batch_before():
    signature, buffer = Summing(4).signatures["sum"], np.full((4, 4), 99, np.int32)
    PaddedBatch(signature, {"values": [[1, 2], [3]]}, {"values": buffer.shape}).write({"values": buffer})
    assert buffer.tolist() == [[1, 2, 0, 0], [3, 0, 0, 0], [1, 2, 0, 0], [1, 2, 0, 0]]


def test_a_graph_that_packs_its_rows_is_charged_for_no_padding():
    backend = Summing(None)
    backend.signatures["sum"] = msgspec.structs.replace(backend.signatures["sum"], packs_rows=True)
    run_rows(backend, "sum", {"values": [np.ones(length) for length in (40, 2, 20, 2, 30)]})
    assert backend.shapes == [(1, 40), (4, 30)]
