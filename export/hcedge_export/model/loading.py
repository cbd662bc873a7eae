"""Opening a model, whichever kind of file it is."""

import os
from pathlib import Path

from hcedge.host.progress import log
from hcedge_export.errors import ModelError
from hcedge_export.model.folder import read_model
from hcedge_export.model.reference import Model
from hcedge_export.model.upstream import Assumptions, read_checkpoint

ModelSource = str | os.PathLike[str] | Model


def load_model(source: ModelSource, assumptions: Assumptions | None = None) -> Model:
    """Open a model folder or an upstream checkpoint. `assumptions` is for a checkpoint only."""
    assumptions = assumptions or Assumptions()
    if not isinstance(source, Model) and Path(source).is_file():
        model = read_checkpoint(Path(source), assumptions)
        for note in model.notes:
            log.info(note)
        return model
    if not isinstance(source, Model) and not Path(source).exists():
        raise ModelError(f"{source} does not exist")
    if assumptions != Assumptions():
        raise ModelError(
            "--fusion, --activation and the like are for upstream checkpoints: a model folder records its own"
        )
    return source if isinstance(source, Model) else read_model(Path(source))
