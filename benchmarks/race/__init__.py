"""Racing hcedge against its peers, on one model and the same memes."""

import os

# These libraries would otherwise report usage. NNCF refrains only if it believes that it is in CI.
os.environ.update(CI="true", NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
