import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hcedge.backends import Backend
from hcedge.backends.batching import run_rows
from hcedge.bundle.graphs import Axis, Signature, Tensor

BUCKETS = (4, 16, 40)


class Summing(Backend):
    """A backend whose one graph sums each row, and which records the shapes that it was given."""

    def __init__(self, max_batch):
        tensors = {"values": Tensor("int32", ("length",))}, {"sum": Tensor("int32")}
        self.signatures = {"sum": Signature(*tensors, cpu_run_size=64, axes={"length": Axis(1, 8, BUCKETS)})}
        self.max_batch, self.shapes = max_batch, []

    def run(self, batches):
        self.shapes.append(batches["sum"]["values"].shape)
        return {"sum": {"sum": batches["sum"]["values"].sum(axis=1)}}


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=40), max_size=30), st.sampled_from([None, 1, 5, 8]))
def test_rows_come_back_in_order_from_batches_that_the_backend_takes(rows, max_batch):
    backend = Summing(max_batch)
    assert run_rows(backend, sum={"values": list(map(np.array, rows))})["sum"]["sum"] == list(map(sum, rows))
    if max_batch:
        assert all(batch in (1, 2, 4, max_batch) and length in BUCKETS for batch, length in backend.shapes)
        assert len(backend.shapes) == -(-len(rows) // max_batch)
    else:
        assert all(batch * length <= 64 for batch, length in backend.shapes)
        assert sum(batch for batch, _ in backend.shapes) == len(rows)
