import pytest

from tests.cli.trained_runs import make_picture_run


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run folder and its data, at a path that Hydra's grammar would reject."""
    return make_picture_run(tmp_path_factory.mktemp("é [1]"))


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
