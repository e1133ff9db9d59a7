import pytest

from tests.studies.synthetic import StudyBuilder


@pytest.fixture
def study(tmp_path):
    return StudyBuilder(tmp_path / "study")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model that loads by name."""
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")
