"""The `hcedge` command. Each subcommand parses its options, calls the library and prints.

The library is imported inside the commands, so that `--help` is instant and the runtime never loads torch.
"""

import io
import logging
import os
import signal
import sys
import threading
from typing import Any

import click

from hcedge import __version__
from hcedge.cli import measuring, moderating, reviewing, running, timing, workstation
from hcedge.errors import HcedgeError


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from hcedge.host.progress import write_line

        write_line(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (HcedgeError, OSError) as error:
            from hcedge.host.progress import write_line

            write_line(f"Error: {error}")
            ctx.exit(getattr(error, "exit_status", 1))


def _set_level(context: click.Context, _: click.Parameter, quiet: bool) -> None:
    """The option stands before the command or after it. Only the one before may ask for progress."""
    if quiet or context.parent is None:
        logging.getLogger("hcedge").setLevel(logging.WARNING if quiet else logging.INFO)


_quiet = click.option(
    "-q", "--quiet", is_flag=True, expose_value=False, callback=_set_level, help="Show only warnings and results."
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="hcedge")
@_quiet
def main() -> None:
    """Run the Hate-CLIPper meme classifier fast, with proof that it gives the answers of the model you trained.

    The exit status is 1 if a meme or the parity gate failed, and 2 for a wrong call. The manual's page on errors
    lists the others.
    """
    log = logging.getLogger("hcedge")
    log.handlers, log.propagate = [_Stderr()], False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # results are UTF-8, whatever the locale
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial output is cleared


for _module in (workstation, running, measuring, timing, moderating, reviewing):
    for _command in _module.COMMANDS:
        main.add_command(_quiet(_command))
