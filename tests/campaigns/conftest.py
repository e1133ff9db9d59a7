import pytest

from tests.tiny import tiny_module, tiny_tokenizer


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model that loads by name."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_module().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
