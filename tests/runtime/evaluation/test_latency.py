"""What `bench` reports and how it compares. The figures are checked against a clock that only scripted calls move."""

import itertools
import json
from dataclasses import replace

import msgspec
import pytest

from hcedge import Classifier, ManifestError
from hcedge.evaluation import latency
from hcedge.evaluation.latency import Benchmark, Timing


class Clock:
    now = 0.0

    def costing(self, milliseconds, call=lambda *_, **__: None):
        """Wrap a call, so that each use of it takes the next of these times."""
        costs = itertools.cycle(milliseconds)

        def timed(*arguments, **options):
            self.now += next(costs) / 1000
            return call(*arguments, **options)

        return timed


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(latency, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def scripted(clock, bundle, monkeypatch):
    """Loads a real classifier, whose calls take known times: ten times as long if the meme has no caption."""
    for stage, cost in {"encode_frames": 300, "encode_windows": 200, "score_views": 100}.items():
        monkeypatch.setattr(latency, stage, clock.costing([cost]))

    class Preprocessor:
        def __init__(self, real):
            self.real, self.limits, self.windows = real, real.limits, clock.costing([400])

        def prepare(self, image, caption):
            clock.now += 0.6 if caption is None else 0.5
            return self.real.prepare(image, caption or "")

    class Scripted:
        def __init__(self, threads):
            clock.now += 2.5
            self.real, self.threads, self.timed = Classifier(bundle, "cpu", "int8", 1), threads, set()
            self.preprocessor = Preprocessor(self.real.preprocessor)
            self.costs = itertools.cycle([0.010] * 90 + [0.020] * 8 + [0.050] * 2)

        def __getattr__(self, name):
            return getattr(self.real, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.real.close()

        def predict(self, image, caption):
            assert image.startswith((b"\x89PNG", b"\xff\xd8"))  # It is in memory, and is not the file that fails.
            clock.now += 0.1 if caption is None else next(self.costs)

        def predict_many(self, pairs, batch_size=8):
            if isinstance(pairs, list):
                yield from self.real.predict_many((image, caption or "") for image, caption in pairs)
                return
            for _, caption in pairs:
                clock.now += (0.1 if caption is None else 0.01) / self.threads / (2 if batch_size > 1 else 1)
                yield None

    return Scripted


def test_a_slow_start_is_not_timed(clock):
    times = latency.repeat(clock.costing([900, 100] + [62.5] * 100), [None], seconds=4)
    assert times == pytest.approx([62.5] * 64)


def test_every_figure_is_what_the_clock_gave(scripted, memes):
    pairs = [(memes[0].image, "a caption"), (__file__, "no image"), (memes[2].image, None)]
    timing = latency.time_variant(scripted, pairs, threads=2, seconds=11.6)
    assert (timing.variant, timing.device, timing.load_seconds) == ("cpu-int8", "cpu", pytest.approx(2.5))
    assert timing.first_seconds == pytest.approx(2.51)
    assert timing.samples == pytest.approx(1000, abs=1)
    without = {f"p{share}, no caption": 100 for share in (50, 95, 99)}
    assert timing.latency_ms == pytest.approx({"p50": 10, "p95": 20, "p99": 50} | without)
    stages = {"decode": 500, "tokenize": 400, "image": 300, "text": 200, "head": 100, "decode and OCR": 600}
    assert timing.stage_ms == pytest.approx(stages)
    assert timing.memes_per_second == pytest.approx(
        {
            "batch 1, threads 1": 100,
            "batch 8, threads 1": 200,
            "batch 1, threads 2": 200,
            "batch 8, threads 2": 400,
            "batch 8, threads 2, no caption": 40,
        }
    )


def test_failures_alone_are_never_timed(scripted, caplog):
    with pytest.raises(ManifestError, match="no meme could be scored"):
        latency.time_variant(scripted, [(__file__, "a caption")], threads=1, seconds=1)
    assert "not a readable image" in caplog.text


def run(*rows, **changes):
    figures = {"latency_ms": {"p50": 10, "p95": 20, "p99": 30}, "memes_per_second": {"batch 8": 100}} | changes
    figures.setdefault("peak_megabytes", 200)
    rows = rows or [("cpu-int8", "cpu")]
    return Benchmark("hcedge", "64 generated memes", [Timing(*row, "a CPU", 1, 90, 0, 1, **figures) for row in rows])


@pytest.mark.parametrize(
    ("changes", "worse"),
    [
        ({"latency_ms": {"p50": 11.9, "p95": 2, "p99": 300}}, []),
        ({"latency_ms": {"p50": 12.1, "p95": 40}}, ["latency p50 is 21% worse", "latency p95 is 100% worse"]),
        ({"memes_per_second": {"batch 8": 50}}, ["time per meme at batch 8 is 100% worse"]),
        ({"memes_per_second": {"batch 8": 500}, "peak_megabytes": 300}, ["peak memory is 50% worse"]),
    ],
)
def test_a_cost_that_grew_past_the_slack_is_a_regression(changes, worse):
    assert run(**changes).regressions(run(), slack=0.2) == [f"cpu-int8 on cpu: {cost}" for cost in worse]


def test_whatever_the_earlier_run_timed_must_still_be_there():
    both = run(("cpu-int8", "cpu"), ("cpu-int8", "openvino"))
    assert both.regressions(run()) == []
    assert run().regressions(both) == ["cpu-int8 on openvino is in the earlier run, and not in this one"]
    (gone,) = run().regressions(run(latency_ms={"p50": 10, "p50, no caption": 80}))
    assert gone.startswith("cpu-int8 on cpu: latency p50, no caption is in the earlier run")


@pytest.mark.parametrize(
    ("earlier", "options", "status", "message"),
    [
        (run(), (), 0, ""),
        (run(peak_megabytes=100), (), 3, "peak memory is 100% worse"),
        (run(("cpu-fp32", "cpu")), (), 3, "cpu-fp32 on cpu is in the earlier run"),
        (run(), ("--budget", 90), 0, ""),
        (run(), ("--budget", 89), 4, "latency p95, no caption is 90.0 ms, past the budget of 89 ms"),
        (run(), ("--budget", 20, "--ocr-budget", 90), 0, ""),
        (run(peak_megabytes=100), ("--budget", 19, "--ocr-budget", 90), 4, "latency p95 is 20.0 ms"),
        ({"timings": []}, (), 2, "is not the output of"),
    ],
)
def test_each_gate_has_its_exit_status(cli, monkeypatch, tmp_path, earlier, options, status, message):
    now = run(latency_ms={"p50": 10, "p95": 20, "p95, no caption": 90})
    monkeypatch.setattr(latency, "benchmark", lambda *_, **__: now)
    (tmp_path / "saved.json").write_bytes(msgspec.json.encode(earlier))
    result = cli("bench", tmp_path, "--against", tmp_path / "saved.json", *options, status=status)
    assert (message in result.stderr, bool(result.stderr)) == (True, bool(status))
    assert ("time to load" in result.stdout) == (status != 2)


def test_a_budget_for_uploads_that_were_not_timed_is_not_met():
    assert run().overruns(100) == []
    assert "none could be timed" in run().overruns(100, 1000)[0]


def test_each_variant_is_timed_in_a_process_of_its_own(cli, bundle, memes, write_manifest):
    manifest = write_manifest([memes[0], replace(memes[1], image=__file__)])
    command = ("bench", bundle, "--seconds", 0.005, "--device", "cpu", "--threads", 1, "--data", manifest, "--json")
    ballast = b"x" * 400_000_000
    timings = json.loads(cli(*command).stdout)["timings"]
    assert [timing["variant"] for timing in timings] == ["cpu-int8", "cpu-fp32"]
    assert all(timing["megabytes"] < timing["peak_megabytes"] < len(ballast) / 1e6 for timing in timings)
