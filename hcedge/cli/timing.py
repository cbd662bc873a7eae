"""The `bench` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.cli import options

if TYPE_CHECKING:
    from hcedge.evaluation.latency import Benchmark
    from hcedge.manifests import Columns
    from hcedge.reports.tables import Section

SLOWER, PAST_BUDGET = 3, 4
"""The exit statuses of the two gates."""

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command()
@click.argument("bundle", type=options.BUNDLE)
@click.option("--data", type=options.EXISTING, help="Memes to time. By default, generated 640 x 480 JPEGs.")
@click.option("--seconds", type=_POSITIVE, default=3.0, help="For each measurement. By default, 3.")
@click.option("--against", type=options.EXISTING, metavar="FILE.json", help="A saved --json run to compare with.")
@click.option("--slack", type=click.FloatRange(0), default=0.2, help="The share that counts as noise. By default, 0.2.")
@click.option("--budget", type=_POSITIVE, metavar="MS", help="The longest that any p95 latency may be.")
@click.option("--ocr-budget", type=_POSITIVE, metavar="MS", help="Another budget for uploads with no caption.")
@options.as_json
@options.device
@options.columns
def bench(
    bundle: Path,
    data: Path | None,
    seconds: float,
    against: Path | None,
    slack: float,
    budget: float | None,
    ocr_budget: float | None,
    as_json: bool,
    device: dict[str, Any],
    columns: Columns,
) -> None:
    """Time each variant on each device that this machine has, from file bytes in memory to the score.

    The exit status is 3 if p50, p95, a throughput or the memory is worse than in the saved run, or if a variant or a
    figure of that run has gone, so give both runs the same options and an idle machine. It is 4 past a budget.
    """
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
    overruns = result.overruns(budget, ocr_budget)
    for problem in regressions + overruns:
        log.warning("%s", problem)
    if regressions or overruns:
        sys.exit(PAST_BUDGET if overruns else SLOWER)


def _sections(benchmark: Benchmark) -> list[Section]:
    """Give each variant on each device a column."""
    columns = [
        {
            "": timing.variant,
            "device": timing.device,
            **{f"latency {name}": f"{value:.1f} ms" for name, value in timing.latency_ms.items()},
            **{f"  {stage}": f"{value:.2f} ms" for stage, value in timing.stage_ms.items()},
            **{setting: f"{rate:.1f} memes/s" for setting, rate in timing.memes_per_second.items()},
            "time to load": f"{timing.load_seconds:.2f} s",
            "  and to the first score": f"{timing.first_seconds:.2f} s",
            "peak host memory": f"{timing.peak_megabytes:.0f} MB",
            "size": f"{timing.megabytes:.0f} MB",
            "mean score difference": f"{timing.mean_difference:.2g}",
            "same decision": f"{timing.same_decision:.1%}",
        }
        for timing in benchmark.timings
    ]
    models = dict.fromkeys(f"{timing.name}: model {timing.model}" for timing in benchmark.timings)
    hardware = dict.fromkeys(f"{timing.device}: {timing.hardware}" for timing in benchmark.timings)
    return [
        "\n".join([f"{benchmark.memes}, with {benchmark.software}", *hardware, *models]),
        [(name, *(column.get(name, "-") for column in columns)) for name in max(columns, key=len)],
    ]


COMMANDS = (bench,)
