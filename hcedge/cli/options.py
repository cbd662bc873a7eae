"""Groups of options that several commands share. Each reaches its command as one value."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hcedge.bundle.hub import is_on_hub
from hcedge.host.files import check_free, write_whole
from hcedge.inputs.limits import Limits

if TYPE_CHECKING:
    from hcedge.backends import EngineOptions
    from hcedge.manifests import Columns

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class _BundleName(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return Path(value) if is_on_hub(value) else super().convert(value, param, ctx)


BUNDLE = _BundleName(exists=True, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
NEW = click.Path(path_type=Path)
FUSIONS = ("align", "cross", "cross_nd", "concat", "cmaf", "align_concat")
COUNT = click.IntRange(min=1)


def _group(name: str, build: Callable[..., Any], **options: tuple[str, dict[str, Any]]) -> Decorator:
    """Add `options`, each a flag and click's settings, and pass `build(**their values)` as the argument `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            built = build(**{key: values.pop(f"{name}_{key}") for key in options})
            return command(**values, **{name: built})

        for key, (flag, settings) in reversed(options.items()):
            click.option(flag, f"{name}_{key}", **settings)(gathered)
        return gathered

    return decorate


def named_numbers(option: str, assignments: tuple[str, ...], names: list[str]) -> dict[str, float]:
    """Parse NAME=NUMBER pairs."""
    numbers = {}
    for assignment in assignments:
        name, _, number = assignment.partition("=")
        try:
            numbers[names[names.index(name.replace("-", "_"))]] = float(number)
        except ValueError:
            message = f"{assignment!r} is not NAME=NUMBER with one of {', '.join(names)}"
            raise click.BadParameter(message, param_hint=option) from None
    return numbers


def _limits(assignments: tuple[str, ...]) -> Limits:
    from PIL import Image

    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Limits)}
    numbers = named_numbers("--limit", assignments, list(kinds))
    try:
        limits = Limits(**{name: kinds[name](number) for name, number in numbers.items()})
        Image.MAX_IMAGE_PIXELS = int(limits.megapixels * 1e6)  # The CLI owns its process, so it may do this.
    except (ValueError, OverflowError) as error:
        raise click.BadParameter(str(error), param_hint="--limit") from None
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    return limits


def _columns(**names: Any) -> Columns:
    from hcedge.manifests import Columns

    return Columns(**names)


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _option(flag: str, text: str, **settings: Any) -> tuple[str, dict[str, Any]]:
    return flag, {"help": text, **settings}


def _choice(flag: str, text: str, *choices: str) -> tuple[str, dict[str, Any]]:
    return _option(flag, text, type=click.Choice(choices))


limits = _group(
    "limits",
    _limits,
    assignments=_option(
        "--limit", "Change a bound on one meme, as in megapixels=200.", multiple=True, metavar="NAME=N"
    ),
)

columns = _group(
    "columns",
    _columns,
    **{
        role: _option(f"--{role}-column", f"The manifest's {role} column, if it is not {usual}.", metavar="NAME")
        for role, usual in (("image", "img"), ("caption", "text"), ("label", "label"), ("id", "id"))
    },
    image_root=_option(
        "--image-root",
        "The folder that image paths start from. By default, the manifest's own.",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
    ),
    positive=_option(
        "--positive", "A label that means hateful, if labels are not 0 and 1.", multiple=True, metavar="NAME"
    ),
    negative=_option(
        "--negative", "A label that means not hateful, if there are several.", multiple=True, metavar="NAME"
    ),
)


def _engine_options(**values: Any) -> EngineOptions:
    from hcedge.backends import EngineOptions

    return EngineOptions(**given(**values))


def _device(max_batch: int | None, workspace_megabytes: int | None, **values: Any) -> dict[str, Any]:
    engines = _engine_options(max_batch=max_batch, workspace_megabytes=workspace_megabytes)
    return given(**values, engine_options=engines)


_ENGINE_OPTIONS = {
    "max_batch": _option(
        "--max-batch",
        "The most memes in one GPU run. By default it follows the GPU's memory, from 8 to 128.",
        type=COUNT,
    ),
    "workspace_megabytes": _option("--workspace", "TensorRT: MB for tactics. By default, 1024.", type=COUNT),
}

engine_options = _group("engine_options", _engine_options, **_ENGINE_OPTIONS)

device = _group(
    "device",
    _device,
    device=_option("--device", "auto (the default), cpu, openvino, cuda[:N] or tensorrt[:N].", metavar="DEVICE"),
    precision=_choice("--precision", "By default, fp16 on a GPU and int8 on the CPU.", "auto", "fp32", "fp16", "int8"),
    threads=_option("--threads", "CPU threads. By default, as many as this process may use.", type=COUNT),
    target=_choice("--target", "With --device cpu, nvidia checks the GPU's graphs there.", "auto", "cpu", "nvidia"),
    **_ENGINE_OPTIONS,
)

decisions = _group(
    "decisions",
    given,
    threshold=_option(
        "--threshold",
        "Flag from this score on, in place of the stored threshold.",
        type=click.FloatRange(0, 1),
        metavar="X",
    ),
    known=_option("--known", "A file of known memes, which `hcedge remember` writes.", type=EXISTING, metavar="FILE"),
)

_CHECKPOINT_OPTIONS = {
    "fusion": _choice("--fusion", "Upstream checkpoint: needed if its head is cross-shaped.", *FUSIONS),
    "activation": _choice(
        "--activation", "Upstream checkpoint: OpenAI's weights use quick_gelu.", "quick_gelu", "gelu"
    ),
    "caption_mode": _option(
        "--caption-mode", "Upstream checkpoint: its caption_mode. By default, none.", metavar="MODE"
    ),
    "repair_captions": _option(
        "--repair-captions/--no-repair-captions",
        "Upstream checkpoint: whether its tokenizer ran ftfy. By default, it did.",
        default=None,
    ),
    "image_size": _option("--image-size", "Upstream checkpoint: its image_size. By default, 224.", type=COUNT),
    "image_heads": _option("--image-heads", "Upstream checkpoint: the image encoder's attention heads.", type=COUNT),
    "text_heads": _option("--text-heads", "Upstream checkpoint: the text encoder's attention heads.", type=COUNT),
}

# Few users have an upstream checkpoint, so only `export --help` lists the options that describe one.
listed_checkpoint = _group("checkpoint", given, **_CHECKPOINT_OPTIONS)
checkpoint = _group(
    "checkpoint",
    given,
    **{name: (flag, shown | {"hidden": True}) for name, (flag, shown) in _CHECKPOINT_OPTIONS.items()},
)


@dataclasses.dataclass(frozen=True)
class Page:
    """Where an HTML report goes, if anywhere."""

    path: Path | None
    embed: bool
    overwrite: bool

    def __post_init__(self) -> None:
        if self.path:
            check_free(self.path, overwrite=self.overwrite)
        elif self.embed:
            raise click.UsageError("--embed-memes needs --report FILE.html.")

    def write(self, render: Callable[[Limits | None], str], limits: Limits) -> None:
        if self.path:
            write_whole(self.path, render(limits if self.embed else None).encode())


page = _group(
    "page",
    Page,
    path=_option("--report", "Also write a self-contained HTML page with plots.", type=NEW, metavar="FILE.html"),
    embed=_option("--embed-memes", "Put memes and captions in the page, blurred until clicked.", is_flag=True),
    overwrite=_option("--overwrite", "Replace an earlier output.", is_flag=True),
)

threshold = click.option(
    "--threshold",
    metavar="X|TARGET",
    help="Flag from this score on, or choose the score on labelled memes for a target: "
    "f1, precision=X, recall=X, fpr=X or flag_rate=X. precision and flag_rate need --prevalence.",
)
long_captions = click.option(
    "--long-captions",
    type=click.Choice(["windows", "truncate"]),
    help="For a model: past 77 tokens, score overlapping windows (the default), or cut as upstream does.",
)
find_views = click.option(
    "--find-views/--no-find-views",
    default=None,
    help="Trim margins and find the picture inside a screenshot. It is on for models that `train` writes.",
)
ocr_scripts = click.option(
    "--ocr-script",
    "ocr_scripts",
    multiple=True,
    metavar="NAME_OR_FILE",
    help="Let OCR read a further script, such as devanagari.",
)
threads = click.option("--threads", type=COUNT, help="CPU threads. By default, as many as this process may use.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
