"""Choosing where actors run, and what reaches them. None of this starts Ray."""

import os
import stat
import time

import pytest
import ray

from hcedge import Classifier
from hcedge.backends.devices import Request
from hcedge.backfill import placement, ship
from hcedge.backfill.placement import NODE_ID, Node, Placement, choose
from hcedge.bundle.index import Bundle
from hcedge.errors import DeviceError, UnavailableError

PLAIN = Node("plain", "host-a", cores=6, gpus=0)
FAST = Node("fast", "host-b", cores=32, gpus=2)
CPU_WHEEL = Node("wheel", "host-c", cores=16, gpus=1, obstacle="Not cuda: this ONNX Runtime is the CPU build.")


def test_a_gpu_that_hcedge_cannot_use_gives_an_actor_on_every_core_and_a_warning(caplog):
    assert choose([PLAIN, CPU_WHEEL], "auto", None) == Placement("cpu", cores=1, gpus=0, actors=22)
    assert f"host-c: {CPU_WHEEL.obstacle}" in caplog.text


def test_usable_gpus_share_their_nodes_cores_and_other_gpu_nodes_are_avoided():
    assert choose([PLAIN, FAST, CPU_WHEEL], "auto", None) == Placement("auto", 16, 1, 2, {NODE_ID: "!in(wheel)"})
    assert choose([PLAIN, FAST], "cuda", 20) == Placement("cuda", cores=20, gpus=1, actors=1)


def test_a_device_that_was_asked_for_is_used_or_refused():
    assert choose([PLAIN, FAST], "cpu", 4) == Placement("cpu", cores=4, gpus=0, actors=9)
    with pytest.raises(UnavailableError, match="CPU build"):
        choose([PLAIN, CPU_WHEEL], "cuda", None)
    with pytest.raises(DeviceError, match="room for an actor with 8 cores"):
        choose([PLAIN, PLAIN], "auto", 8)


def test_a_worker_reports_what_is_absent_and_raises_for_what_is_broken(bundle, monkeypatch):
    request, faults = Request(bundle, Bundle.read(bundle)), {"tensorrt": UnavailableError("it is not installed")}

    def best_device(kind):
        if kind in faults:
            raise faults[kind]

    monkeypatch.setattr(placement, "best_device", best_device)
    assert placement._obstacle(request, "auto") is None
    assert placement._obstacle(request, "tensorrt") == "Not tensorrt: it is not installed."
    assert "no cpu int8 variant for cuda" in placement._obstacle(Request(bundle, request.bundle, "int8", "cpu"), "auto")
    faults["cuda"] = DeviceError("the driver failed")
    with pytest.raises(DeviceError, match="the driver failed"):
        placement._obstacle(request, "auto")


@pytest.fixture
def _object_store(monkeypatch, tmp_path):
    """Stands in for Ray's object store, and gives the worker a cache folder of its own."""
    monkeypatch.setattr(ray, "put", bytes)
    monkeypatch.setattr(ray, "get", bytes)
    monkeypatch.setenv("HCEDGE_CACHE", str(tmp_path / "cache"))


@pytest.mark.usefixtures("_object_store")
def test_a_worker_gets_every_file_but_those_of_other_variants(bundle, tmp_path):
    shipment = ship(bundle, precision="int8")
    shipment.open().close()
    (copy,) = (tmp_path / "cache" / "bundles").iterdir()
    others = {file.path for variant in shipment.bundle.variants for file in variant.files}
    others -= {file.path for file in shipment.variant.files}
    names = [{path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file()} for top in (bundle, copy)]
    assert names[0] - names[1] == {"README.md", *others, *(file.path for file in shipment.bundle.checks)}


@pytest.mark.usefixtures("_object_store")
def test_a_worker_that_was_meant_for_a_gpu_never_runs_on_the_cpu(bundle):
    with pytest.raises(DeviceError, match="meant to use a GPU"):
        ship(bundle, "auto").open()


@pytest.mark.usefixtures("_object_store")
def test_snapshots_of_known_memes_are_private_and_old_ones_are_removed(bundle, memes, tmp_path):
    with Classifier(bundle, "cpu", "fp32", known=tmp_path / "known") as moderator:
        before = ship(bundle, precision="fp32", known=tmp_path / "known")
        moderator.remember(memes[0].image, memes[0].caption, label=1)
    with before.open() as worker:
        assert worker.predict(memes[0].image, memes[0].caption).match is None
    (old,) = (tmp_path / "cache" / "known").iterdir()
    assert stat.S_IMODE(old.stat().st_mode) == 0o700
    os.utime(old, (time.time() - 8 * 24 * 3600,) * 2)
    with ship(bundle, precision="fp32", known=tmp_path / "known").open() as worker:
        assert worker.predict(memes[0].image, memes[0].caption).match.label == 1
    assert not old.exists()
