"""The `bench` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options

if TYPE_CHECKING:
    from hcedge.evaluation.latency import Benchmark
    from hcedge.manifests import Columns
    from hcedge.reports.tables import Section


@click.command()
@click.argument("bundle", type=options.EXISTING)
@click.option("--data", type=options.EXISTING, help="Memes to time. By default, generated 640 x 480 JPEGs.")
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=3.0, help="For each measurement. By default, 3."
)
@click.option("--against", type=options.EXISTING, metavar="FILE.json", help="A saved --json run: exit 1 if now slower.")
@click.option("--slack", type=click.FloatRange(0), default=0.2, help="The share that counts as noise. By default, 0.2.")
@options.as_json
@options.device
@options.columns
def bench(
    bundle: Path,
    data: Path | None,
    seconds: float,
    against: Path | None,
    slack: float,
    as_json: bool,
    device: dict[str, Any],
    columns: Columns,
) -> None:
    """Time every variant that this machine can run, from file bytes in memory to the score."""
    from hcedge.cli import reports
    from hcedge.evaluation import latency
    from hcedge.host.progress import log
    from hcedge.manifests import Manifest

    earlier = latency.Benchmark.read(against) if against else None
    result = latency.benchmark(bundle, Manifest(data, columns) if data else None, seconds=seconds, **device)
    if as_json:
        reports.print_json(result)
    else:
        reports.print_sections(*_sections(result))
    regressions = result.regressions(earlier, slack) if earlier else []
    for regression in regressions:
        log.warning(regression)
    reports.finish([], passed=not regressions)


def _sections(benchmark: Benchmark) -> list[Section]:
    """Give each variant on each device a column."""
    columns = [
        {
            "": timing.variant,
            "device": timing.device,
            **{f"latency {name}": f"{value:.1f} ms" for name, value in timing.latency_ms.items()},
            **{f"  {stage}": f"{value:.2f} ms" for stage, value in timing.stage_ms.items()},
            **{setting: f"{rate:.1f} memes/s" for setting, rate in timing.memes_per_second.items()},
            "load": f"{timing.load_seconds:.2f} s",
            "peak host memory": f"{timing.peak_megabytes:.0f} MB",
            "size": f"{timing.megabytes:.0f} MB",
            "mean score difference": f"{timing.mean_difference:.2g}",
            "same decision": f"{timing.same_decision:.1%}",
        }
        for timing in benchmark.timings
    ]
    models = dict.fromkeys(f"{timing.variant}: model {timing.model}" for timing in benchmark.timings)
    hardware = dict.fromkeys(f"{timing.device}: {timing.hardware}" for timing in benchmark.timings)
    return [
        "\n".join([f"{benchmark.memes}, with {benchmark.software}", *hardware, *models]),
        [(name, *(column.get(name, "-") for column in columns)) for name in max(columns, key=len)],
    ]


COMMANDS = (bench,)
