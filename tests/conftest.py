import os

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

from tests.helpers import CARD

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# The tensors here are small, and several test processes share the cores.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

if CARD == "sim":
    from tests import simulated

    simulated.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.get_device_module(CARD).is_available():
        pytest.skip("needs a CUDA device, or XTS_SIMULATE=1")


@pytest.fixture
def blank_pictures(monkeypatch):
    """Drawing takes most of a small study's time."""
    monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: file.write(b"\x89PNG"))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
