"""RapidOCR as a peer's reader. It gets the frame that is decoded for the tower, which runs beside it."""

import threading
from dataclasses import dataclass

from hcedge.bundle.ocr import DETECTOR, RECOGNISER
from hcedge.inputs.ocr.stock import stock_path
from hcedge.inputs.preprocessing import Preprocessor

_FIVE_SETTINGS = {
    "Global.use_cls": False,
    "Global.max_side_len": 480,
    "Det.limit_type": "max",
    "Det.limit_side_len": 480,
    "Rec.rec_batch_num": 1,
}
# Short lines are then not padded to 320 pixels. On OpenVINO, RapidOCR fails on lines that are lower than 48.
_SHORT_LINES = {"Rec.rec_img_shape": [3, 48, 96]}

# For each reader, these are its settings and whether it runs on OpenVINO in bfloat16.
READERS = {
    "RapidOCR": ({}, False),
    "tuned RapidOCR": (_FIVE_SETTINGS, False),
    "tuned RapidOCR with short lines": (_FIVE_SETTINGS | _SHORT_LINES, False),
    "tuned RapidOCR in bfloat16": (_FIVE_SETTINGS, True),
    "tuned RapidOCR in bfloat16 with short lines": (_FIVE_SETTINGS | _SHORT_LINES, True),
}

_idle, _lock = {}, threading.Lock()


@dataclass(frozen=True)
class RapidOcrFirst(Preprocessor):
    """Workers that run side by side each get a reader of their own, with a single thread."""

    reader: str = "RapidOCR"

    def _read(self, frames):
        with _lock:
            idle = _idle.setdefault((self.reader, self.threads), [])
            read = idle.pop() if idle else _open(*READERS[self.reader], self.threads or -1)
        try:
            return " ".join(read(frames[0].flat).txts or ())
        finally:
            idle.append(read)


def _open(settings, on_openvino, threads):
    from rapidocr import EngineType, RapidOCR
    from rapidocr.utils.typings import InferencePrecisionHint

    engine = {"EngineConfig.onnxruntime.intra_op_num_threads": threads}
    if on_openvino:
        engine |= {
            "EngineConfig.openvino.inference_num_threads": threads,
            "EngineConfig.openvino.inference_precision_hint": InferencePrecisionHint.BF16,
            "EngineConfig.openvino.enable_cpu_pinning": "NO",
            "Det.engine_type": EngineType.OPENVINO,
            "Rec.engine_type": EngineType.OPENVINO,
            "Det.model_path": str(stock_path(DETECTOR)),
            "Rec.model_path": str(stock_path(RECOGNISER)),
        }
    return RapidOCR(params={"Global.log_level": "error", **engine, **settings})
