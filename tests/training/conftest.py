from pathlib import Path

import pytest
import torch

from tests.training.harness import image_run, text_run


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return image_run(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return text_run(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def own(images):
    """The pictures, with a user's tiny network."""
    return ["model=tests.training.parts.net", *images[2:]]


@pytest.fixture(params=["images", "text"])
def run(request):
    """The arguments of a tiny run of each task."""
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Keep `runs/` out of the checkout, and a trainer's global switches from other tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    benchmark = torch.backends.cudnn.benchmark
    yield
    torch.backends.cudnn.benchmark = benchmark
