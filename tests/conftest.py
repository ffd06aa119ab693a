import importlib
import os
import re
from pathlib import Path

import pytest

# Before any test module can import onnxruntime as an oracle.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The hub's HTTP client overflows on a timeout of over 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 10), 86400))


def pytest_configure(config):
    """Triton reads this when it is first imported, so one run uses either its interpreter or a GPU."""
    if re.search(r"(?<!not )\bgpu\b", config.option.markexpr):
        os.environ.pop("TRITON_INTERPRET", None)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    # A fall back to a higher precision would hide a fault in the lower one.
    config.addinivalue_line("filterwarnings", "error:.*too coarse")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")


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


@pytest.fixture
def interpreter(monkeypatch):
    """The cuda backend in Triton's interpreter, where any access outside a buffer fails the test."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this run uses the GPU")
    importlib.import_module("bounds").install(monkeypatch)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    """Runs a test in the interpreter and, under the gpu marker, on a GPU."""
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
