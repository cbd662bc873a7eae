"""Racing hcedge against its peers, on one model and the same memes."""

import os

# OpenVINO and NNCF report usage unless they believe that they are in CI.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
