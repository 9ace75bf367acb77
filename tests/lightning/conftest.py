import warnings

import pytest
from lightning.fabric.utilities.warnings import PossibleUserWarning


@pytest.fixture(autouse=True)
def without_lightnings_advice():
    warnings.simplefilter("ignore", PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
