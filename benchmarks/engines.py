"""Build every TensorRT engine of some bundles into an empty cache, and report time, size and peak memory.

python benchmarks/engines.py BUNDLE...
"""

import os
import resource
import tempfile
import time

import click

import hcedge
from hcedge.backends.trt.library import load_library
from hcedge.reports import tables


@click.command(help=__doc__)
@click.argument("bundles", nargs=-1, required=True)
def main(bundles):
    table = [("bundle", "variant", "build", "engines", "checked on a GPU", "peak host memory so far")]
    for bundle in bundles:
        for precision in ("fp16", "int8"):
            with tempfile.TemporaryDirectory() as os.environ["HCEDGE_CACHE"]:
                start = time.perf_counter()
                engines = hcedge.build(bundle, precision=precision)
                seconds, size = time.perf_counter() - start, sum(engine.path.stat().st_size for engine in engines)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            checked = "yes" if all(engine.verified for engine in engines) else "no"
            table.append(
                (bundle, engines[0].variant, f"{seconds:.0f} s", f"{size / 1e6:.0f} MB", checked, f"{peak:.1f} GB")
            )
    click.echo(f"{load_library().name}\n{tables.aligned(table)}")


if __name__ == "__main__":
    main()
