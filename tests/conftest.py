import os
import re
from pathlib import Path

import pytest

# Before any test module can import onnxruntime as an oracle.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_configure(config):
    """Triton reads this when it is first imported, so one run uses either its interpreter or a GPU."""
    if re.search(r"(?<!not )\bgpu\b", config.option.markexpr):
        os.environ.pop("TRITON_INTERPRET", None)
    else:
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def test_data():
    """The folder of real models and recorded cases."""
    folder = os.environ.get("GRAPHFERRY_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set GRAPHFERRY_TEST_DATA to the folder of real models and recorded cases")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHFERRY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
