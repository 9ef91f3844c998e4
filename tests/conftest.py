import signal

import pytest
from huggingface_hub import snapshot_download
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def smollm():
    """The id of a small real model, already in the Hugging Face cache."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    return model
