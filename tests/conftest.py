import os

import pytest

from tests.studies.synthetic import StudyBuilder

# Each worker has a core. Torch's threads would wait for one another at every small product.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def study(tmp_path):
    return StudyBuilder(tmp_path / "study")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model that loads by name."""
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")
