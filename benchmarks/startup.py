"""Time one meme from process start to exit: `hcedge predict` against a plain PyTorch script, and `hcedge --help`.

    python benchmarks/startup.py MODEL BUNDLE IMAGE

The model must have published weights. Runs take turns, after one of each to fill the file cache.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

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
    commands = {
        "PyTorch script": [sys.executable, "-c", SCRIPT, model, image, CAPTION],
        "hcedge predict": [hcedge, "-q", "predict", bundle, image, "--text", CAPTION, "--device", "cpu"],
        "hcedge --help": [hcedge, "--help"],
    }
    seconds, outputs = {name: [] for name in commands}, {}
    for name, command in list(commands.items()) * (ROUNDS + 1):
        start = time.perf_counter()
        outputs[name] = subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        seconds[name].append(time.perf_counter() - start)
    rows = [
        (name, f"{statistics.median(times[1:]):.2f} s", outputs[name].split("\n")[0]) for name, times in seconds.items()
    ]
    click.echo(tables.aligned([("command", "median", "output"), *rows]))


if __name__ == "__main__":
    main()
