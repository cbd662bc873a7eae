"""Time one meme from process start to its score, on each CPU engine and in a plain PyTorch script.

    python benchmarks/startup.py MODEL BUNDLE IMAGE

The model must have published weights. Each command first runs with an empty hcedge cache, as on a new device, and then
the commands take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from hcedge.bundle.index import Bundle
from hcedge.reports import tables

ROUNDS, CAPTION = 3, "when the tea is ready"
SCRIPT = """
import json, sys, open_clip, safetensors.torch, torch
from PIL import Image
from hcedge_export.model.head import Head, HeadShape
folder, image, caption = sys.argv[1:]
model = json.load(open(f"{folder}/model.json"))
name, tag, architecture = (model["backbone"][key] for key in ("name", "tag", "architecture"))
clip, _, transform = open_clip.create_model_and_transforms(
    name, tag, force_quick_gelu=architecture["quick_gelu"], image_resize_mode="squash"
)
clip.visual.proj = clip.text_projection = None
head = Head(HeadShape(**model["head"])).eval()
head.load_state_dict(safetensors.torch.load_file(f"{folder}/head.safetensors"))
with torch.inference_mode():
    image = clip.eval().encode_image(transform(Image.open(image))[None])
    print(head(image, clip.encode_text(open_clip.get_tokenizer(name)([caption]))).sigmoid().item())
"""


@click.command(help=__doc__)
@click.argument("model")
@click.argument("bundle")
@click.argument("image")
def main(model, bundle, image):
    hcedge = Path(sys.executable).with_name("hcedge")
    commands = {"PyTorch script": [sys.executable, "-c", SCRIPT, model, image, CAPTION]}
    has_form = any(variant.openvino_parity for variant in Bundle.read(bundle).variants)
    for device in ("cpu", "openvino") if has_form else ("cpu",):
        predict = [hcedge, "-q", "predict", bundle, image, "--device", device]
        commands |= {f"--device {device}": [*predict, "--text", CAPTION], f"--device {device}, no caption": predict}
    commands["hcedge --help"] = [hcedge, "--help"]
    runs = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as caches:
        for name, command in list(commands.items()) * (ROUNDS + 1):
            runs[name].append(first_line(command, Path(caches, name)))
    rows = [("command", "first start", "later starts", "output")]
    for name, ((first, line), *later) in runs.items():
        rows.append((name, f"{first:.2f} s", f"{statistics.median(seconds for seconds, _ in later):.2f} s", line[-50:]))
    click.echo(tables.aligned(rows))


def first_line(command, cache):
    """Return the seconds until the command prints a line, and that line."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HCEDGE_CACHE": str(cache), "PYTHONUNBUFFERED": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        line, seconds = process.stdout.readline(), time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise click.ClickException(f"{command[0]} ended with status {process.returncode}")
    return seconds, line.strip()


if __name__ == "__main__":
    main()
