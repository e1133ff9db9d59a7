import pytest

from tests.studies import StudyBuilder


@pytest.fixture
def study(tmp_path):
    return StudyBuilder(tmp_path / "study")
