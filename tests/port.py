"""A port that knows only docs/porting.md, and checks each of its steps: `python tests/port.py BUNDLE VARIANT`."""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps
from tokenizers import Tokenizer

folder, names = Path(sys.argv[1]), ("bundle.json", "checks/checks.json", "tokenizer.json")
index, checks, vocabulary = (json.loads((folder / name).read_bytes()) for name in names)
graphs = next(v["graphs"] for v in index["variants"] if f"{v['target']}-{v['precision']}" == sys.argv[2])
sessions = {name: InferenceSession(folder / graphs[name]["onnx"]["path"]) for name in ("image", "text", "head")}
tokenizer = Tokenizer.from_str(json.dumps(vocabulary | {"truncation": None, "padding": None}))
start, end, padding = map((settings := index["preprocessing"])["tokenization"].get, ("start", "end", "padding"))
room = settings["context_length"] - (1 if start is None else 2)


def run(graph, right, **inputs):
    (rows,) = sessions[graph].run(None, {name: np.asarray(row)[None] for name, row in inputs.items()})
    assert np.linalg.norm(rows[0] - right) <= graphs[graph]["probe_limit"] * max(np.linalg.norm(right), 1), graph
    return rows[0]


for case in checks["cases"]:
    frame = ImageOps.exif_transpose(Image.open(folder / "checks" / case["image"])).convert("RGBA")
    frame = Image.alpha_composite(Image.new("RGBA", frame.size, (128, 128, 128)), frame).convert("RGB")
    for size in filter(None, (settings["first_size"], settings["image_size"])):
        frame = frame.resize((size, size), Image.Resampling.BICUBIC)
    assert np.abs(np.ravel(frame) - np.fromfile(folder / "checks" / case["pixels"], np.uint8).astype(int)).mean() <= 0.5
    image = run("image", case["image_features"], pixels=frame)
    ids = tokenizer.encode(case["caption"], add_special_tokens=False).ids
    last = max(len(ids) - room, 0) if settings["long_captions"] == "windows" else 0
    for first, right in zip([*range(0, last, room - room // 3), last], case["windows"], strict=True):
        window = [i for i in (start, *ids[first : first + room], end, *[padding] * (room - len(ids))) if i is not None]
        assert window == right["token_ids"], "token_ids"
        text = run("text", right["text_features"], token_ids=np.int32(window), lengths=np.int32(len(window)))
        run("head", right["scores"], image_features=image, text_features=text)
