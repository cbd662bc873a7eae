"""What `bench` reports and how it compares. No test here asserts a speed."""

import json
from dataclasses import replace

import pytest

QUICK = ("--seconds", 0.02, "--device", "cpu")


def test_bench_covers_every_variant_and_stage(cli, bundle):
    timings = json.loads(cli("bench", bundle, *QUICK, "--threads", 2, "--json").stdout)["timings"]
    assert [timing["variant"] for timing in timings] == ["cpu-int8", "cpu-fp32"]
    for timing in timings:
        assert 0 < timing["latency_ms"]["p50"] <= timing["latency_ms"]["p95"] <= timing["latency_ms"]["p99"]
        assert list(timing["stage_ms"]) == ["decode", "tokenize", "image", "text", "head"]
        assert set(timing["memes_per_second"]) == {f"batch {b}, threads {t}" for b in (1, 8) for t in (1, 2)}
        assert timing["megabytes"] < timing["peak_megabytes"] < 400  # its own, not that of the process with torch in it


@pytest.mark.parametrize(("factor", "status"), [(1e-3, 1), (1e3, 0)])
def test_a_regression_against_a_saved_run_exits_with_1(cli, bundle, manifest, tmp_path, factor, status):
    command = ("bench", bundle, *QUICK, "--precision", "int8", "--threads", 1, "--data", manifest.path)
    saved = json.loads(cli(*command, "--json").stdout)
    timing = saved["timings"][0]
    timing["latency_ms"] = {name: value * factor for name, value in timing["latency_ms"].items()}
    timing["memes_per_second"] = {name: rate / factor for name, rate in timing["memes_per_second"].items()}
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    result = cli(*command, "--against", tmp_path / "saved.json", status=status)
    assert ("latency p99" in result.stdout, "cpu-int8 on cpu: latency p50 is" in result.stderr) == (True, bool(status))


def test_bench_never_times_failures(cli, bundle, memes, write_manifest):
    manifest = write_manifest([replace(memes[0], image=__file__)])
    assert "not a readable image" in cli("bench", bundle, *QUICK, "--data", manifest, status=2).stderr


def test_bench_times_uploads_with_no_caption(cli, bundle, memes, write_manifest):
    pytest.importorskip("rapidocr")
    manifest = write_manifest([{"id": 1, "img": memes[0].image}])
    command = ("bench", bundle, *QUICK, "--precision", "int8", "--threads", 1, "--data", manifest, "--json")
    (timing,) = json.loads(cli(*command).stdout)["timings"]
    assert timing["latency_ms"]["p50, no caption"] > 0
    assert timing["stage_ms"]["decode and OCR"] > 0
    assert timing["memes_per_second"]["batch 8, threads 1, no caption"] > 0
