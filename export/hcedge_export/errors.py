"""Failures on the workstation side."""

from hcedge.errors import HcedgeError


class ModelError(HcedgeError):
    """A backbone, model folder or checkpoint cannot be used as it is."""


class ExportError(HcedgeError):
    """The export was stopped before it wrote anything."""


class GateError(HcedgeError):
    """No variant passed the parity gate, so there is no bundle."""

    exit_status = 1
