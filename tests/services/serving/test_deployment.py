"""The Kubernetes example, checked with no cluster."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from hcedge.serving.protocols import ROUTES

ROOT = Path(__file__).parents[3]


def test_the_kubernetes_example_fits_the_schemas_the_image_and_the_routes():
    deployment, service = yaml.safe_load_all((ROOT / "docs" / "kubernetes.yaml").read_text())
    for resource in (deployment, service):
        kubernetes_validate.validate(resource, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(service | {"spec": {"prots": []}}, "1.34", strict=True)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    probed = {probe["httpGet"]["path"] for name, probe in container.items() if name.endswith("Probe")}
    assert probed and probed <= {route.path for route in ROUTES if route.access == "anyone"}
    written = re.findall(r"(?:HCEDGE_CACHE|HF_HOME|TMPDIR)=(\S+)", (ROOT / "Dockerfile").read_text())
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    assert written and all(any(map(Path(folder).is_relative_to, mounts)) for folder in written)
