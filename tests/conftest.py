import gc
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

pytest_plugins = ["tests.support.fake_board"]

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
SLOWEST_FILES = (
    "manual/test_pages.py",
    "mcu_det/test_zoo.py",
    "mcu_det/benchmark/test_targets.py",
    "mcu_det/verification/test_verify.py",
    "mcu_det/simulator/test_camera.py",
    "mcu_det/training/test_command.py",
    "formats/test_version_1.py",
)

gc.set_threshold(100_000)  # as the `mcu-det` program does
if "PYTEST_XDIST_WORKER" in os.environ:  # every core has a worker, so spinning BLAS threads would only slow the others
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """Move SLOWEST_FILES to the front, so that no worker starts one when the others are about to finish."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def _default_signal_handlers():
    """Restore SIGINT and SIGHUP, because subprocesses would inherit SIG_IGN from a background job or `nohup`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="module")
def unoptimized_xla():
    """Compile JAX functions in a third of the time, for tests that run them only briefly."""
    with mock.patch("mcu_det.networks.kernels.CPU_COMPILER_OPTIONS", {"xla_backend_optimization_level": 0}):
        yield


@pytest.fixture(scope="session")
def shared_directory():
    """Directory of third-party models and images next to the checkout."""
    if not SHARED_DIRECTORY.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs the reference models and data in {SHARED_DIRECTORY}"
        )
    return SHARED_DIRECTORY
