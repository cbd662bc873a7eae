"""Backfills on real Ray nodes, which listen on loopback only."""

import ipaddress
import json
import logging
import shutil
from dataclasses import replace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import requests
from ray.cluster_utils import Cluster

from hcedge import Classifier, Manifest
from hcedge.backfill import Backfill, ScoreMemes, connect, ship
from hcedge.backfill.cluster import loopback_only

FP32 = ("--precision", "fp32")


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def close_to(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


@pytest.fixture
def archive(memes, tmp_path):
    """Two files as Hugging Face stores them, in small row groups, with a null image and a damaged one."""
    images = [{"bytes": meme.image.read_bytes(), "path": "gone.png"} for meme in memes[:40]]
    images[3], images[30] = None, {"bytes": b"junk", "path": None}
    table = pa.table({"image": images, "Caption": [meme.caption for meme in memes[:40]], "label": [1] * 40})
    (folder := tmp_path / "archive").mkdir()
    for name, part in (("a", table[:25]), ("b", table[25:])):
        pq.write_table(part, folder / f"{name}.parquet", row_group_size=10)
    return folder


def test_parquet_in_and_out_needs_no_cluster(cli, bundle, archive, reference_scores, tmp_path):
    cli("predict", bundle, archive, "-o", tmp_path / "out.parquet", *FP32, status=1)
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert [row["id"] for row in rows] == [str(row) for row in range(40)]
    assert [number for number, row in enumerate(rows) if row["error"]] == [3, 30]
    expected = [None if number in (3, 30) else score for number, score in enumerate(reference_scores[:40])]
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_parquet_paths_are_relative_to_their_file(cli, bundle, memes, reference_scores, tmp_path):
    shutil.copy(memes[0].image, tmp_path / "a.png")
    pq.write_table(pa.table({"id": ["007"], "img": ["a.png"], "text": [memes[0].caption]}), tmp_path / "m.parquet")
    (row,) = rows_of(cli("predict", bundle, tmp_path / "m.parquet", *FP32).stdout)
    assert (row["id"], row["score"]) == ("007", pytest.approx(reference_scores[0], abs=1e-4))
    assert "no column 'alt'" in cli("predict", bundle, tmp_path / "m.parquet", "--caption-column=alt", status=2).stderr
    (tmp_path / "m.parquet").write_text("junk")
    assert "as Parquet" in cli("predict", bundle, tmp_path / "m.parquet", status=2).stderr


def test_a_local_run_resumes_to_the_single_process_results(cli, bundle, archive, memes, tmp_path):
    with Classifier(bundle, "cpu", "fp32", known=tmp_path / "known") as classifier:
        classifier.remember(memes[20].image, memes[20].caption, label=0, id="allowed")
    options = [*FP32, "--threshold", "0", "--known", tmp_path / "known"]
    expected = cli("predict", bundle, archive, *options, status=1).stdout
    (output := tmp_path / "out.jsonl").write_text("".join(expected.splitlines(keepends=True)[:13]))
    cli("predict", bundle, archive, "-o", output, "--resume", *options, "--ray", status=1)
    found, expected = rows_of(output.read_text()), rows_of(expected)
    assert found[20]["match"]["id"] == "allowed"
    assert all(row["label"] == ("match" not in row) for row in found if "error" not in row)
    assert [row.pop("match", None) for row in found] == close_to([row.pop("match", None) for row in expected])
    assert found == close_to(expected)


def test_a_local_instance_is_private_and_runs_the_public_callable(bundle, memes, reference_scores, monkeypatch):
    requested = []
    monkeypatch.setattr(requests, "get", lambda url, **_: requested.append(url))
    earlier = set(psutil.net_connections())  # Other tests may have downloaded weights.
    with connect():
        rows = [{"key": key, "file": str(meme.image), "words": meme.caption} for key, meme in enumerate(memes[:8])]
        scored = ray.data.from_items(rows, override_num_blocks=1).map_batches(
            ScoreMemes,
            fn_constructor_args=[ship(bundle, precision="fp32"), "file", "words"],
            batch_format="pyarrow",
            batch_size=8,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        scores = {row["key"]: row["prediction"]["score"] for row in scored.take_all()}
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ours, taken = {process.pid for process in processes}, {connection.laddr for connection in earlier}
        addresses = {c.laddr.ip for c in psutil.net_connections() if c.pid in ours and c.laddr not in taken}
        assert not any("dashboard/dashboard.py" in " ".join(process.cmdline()) for process in processes)
    assert scores == pytest.approx(dict(enumerate(reference_scores[:8])), abs=1e-4)
    assert not requested
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_losing_a_node_loses_and_doubles_no_row(cli, bundle_copy, memes, write_manifest, caplog):
    awkward = [replace(memes[0], id=7, caption="\ud83d tea"), replace(memes[0], id="\udc80", image="gone\udc80.png")]
    awkward.append({"id": "read by OCR", "img": memes[0].image})
    manifest = write_manifest([*awkward, *(replace(m, id=f"{turn}-{m.id}") for turn in range(25) for m in memes)])
    expected = rows_of(cli("predict", bundle_copy, manifest, *FP32, status=1).stdout)
    logging.getLogger("hcedge").propagate = True
    with loopback_only():
        cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            second = cluster.add_node(num_cpus=1, num_gpus=1)  # Ray counts a GPU that hcedge cannot use.
            with connect(cluster.address):
                backfill = Backfill(bundle_copy, precision="fp32")
                assert (backfill.placement.device, backfill.placement.actors) == ("cpu", 2)
                assert "so the actors run on the CPU" in caplog.text
                shutil.rmtree(bundle_copy)  # The workers can now get it from the object store only.
                rows = backfill.rows(Manifest(manifest))
                found = [next(rows) for _ in range(300)]
                raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
                assert any("ScoreMemes" in " ".join(worker.cmdline()) for worker in raylet.children())
                cluster.remove_node(second, allow_graceful=False)
                found += rows
        finally:
            cluster.shutdown()
    assert "text" in found[2]
    assert {row["model"] for row in found if "error" not in row} == {backfill.identity}
    assert [rows[1].pop("error")[:11] for rows in (found, expected)] == ["cannot read"] * 2
    assert found == close_to(expected)
