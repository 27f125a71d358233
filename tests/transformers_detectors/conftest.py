import pytest
from transformers_factories import save_transformers_model


@pytest.fixture(scope="session")
def get_source_directory(tmp_path_factory):
    """A function from a model type to the directory of a tiny random model. Tests must not modify it."""
    root = tmp_path_factory.mktemp("transformers")

    def get_directory(model_type):
        directory = root / model_type
        return directory if directory.exists() else save_transformers_model(model_type, directory)

    return get_directory
