"""Write a checkpoint with the paper's full cross head (n = m = 1024, 1.1B weights), to try an export's memory on.

    python -m benchmarks.cross_head cross.ckpt
    /usr/bin/time -v hcedge export cross.ckpt --fusion cross -o bundle --data MEMES --threshold 0.5

The towers are OpenAI's ViT-L/14 and the head is random, so its scores mean nothing. Needs the `test` extra.
"""

import click
import torch

from tests.upstream import Upstream


@click.command(help=__doc__)
@click.argument("output")
@click.option("--backbone", default="ViT-L-14", show_default=True)
def main(output, backbone):
    upstream = Upstream.around(backbone, fusion="cross", dim=1024)
    torch.nn.init.normal_(upstream.output.weight, std=0.02)
    upstream.save(output)


if __name__ == "__main__":
    main()
