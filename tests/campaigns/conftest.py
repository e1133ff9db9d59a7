import pytest

from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model that loads by name."""
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")
