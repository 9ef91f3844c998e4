import pytest
from tiny_models import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model of three layers."""
    return write_model(tmp_path_factory.mktemp("tiny"))
