import os
from contextlib import ExitStack, closing

import pytest
import torch
from hypothesis import settings

from configs.settings import load_settings
from engine.engine import Engine
from tests.servers import EXAMPLES, SMOL, running_server
from tests.tiny import save_tiny, tiny_config

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=4 * EXAMPLES)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_weight_cache(tmp_path_factory):
    os.environ["TIERSERVE_OFFLOAD_FOLDER"] = str(tmp_path_factory.mktemp("offload"))
    os.environ["TIERSERVE_TIER"] = "cpu-fp32"


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def start():
    """Starts engines, and closes them after the test."""
    with ExitStack() as engines:
        yield lambda model, **flags: engines.enter_context(closing(Engine(load_settings(model=str(model), **flags))))


@pytest.fixture
def llama(tmp_path):
    return save_tiny(tmp_path / "llama", tiny_config("llama"))


@pytest.fixture(scope="session")
def server():
    with running_server(SMOL) as running:
        yield running
