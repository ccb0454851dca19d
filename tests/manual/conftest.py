"""Fixtures that let the documented commands run without a board, a browser or long training."""

import _thread
import contextlib
import shutil
import urllib.request
import webbrowser
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from pyocd.core.helpers import ConnectHelper

from mcu_det.benchmark import run as benchmarking
from mcu_det.link import device, ports
from mcu_det.training import run as training


@pytest.fixture
def mock_board(fake_board, monkeypatch):
    """Fake board with a mocked debug probe. It runs only while its port is open, because it busy-waits."""

    @contextlib.contextmanager
    def open_port(name):
        with contextlib.ExitStack() as stack:
            if name == fake_board.port:
                fake_board.start_device()
                stack.callback(fake_board.stop_device)
            yield stack.enter_context(ports.open_port(name))

    monkeypatch.setattr(ports, "list_probe_ports", lambda: [fake_board.port])
    monkeypatch.setattr(device, "open_port", open_port)
    monkeypatch.setattr(ConnectHelper, "get_all_connected_probes", lambda **_: [SimpleNamespace(unique_id="a1")])
    monkeypatch.setattr("mcu_det.flashing.confirm_image", mock.Mock())  # the fake board cannot run the new image
    with mock.patch("pyocd.core.session.Session"), mock.patch("pyocd.flash.file_programmer.FileProgrammer"):
        yield


@pytest.fixture
def mock_browser(monkeypatch):
    """Replace `webbrowser.open` with a function that prints the page and interrupts the main thread."""

    def fetch_and_interrupt(url):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                print(page.read().decode())
        finally:
            _thread.interrupt_main()

    monkeypatch.setattr(webbrowser, "open", fetch_and_interrupt)


@pytest.fixture(scope="session")
def training_cache():
    return {}


@pytest.fixture
def reduced_workloads(monkeypatch, training_cache, patch_model_file, unoptimized_xla):
    """Limit training to one small epoch, cached per recipe, and the benchmarked zoo to one small model."""
    train = training.train

    def train_one_epoch(recipe, out, **options):
        settings = recipe.model_copy(update={"datasets": [Path(name).name for name in recipe.datasets]})
        if (key := settings.model_dump_json()) not in training_cache:
            short_recipe = recipe.model_copy(update={"epochs": 1, "size": (64, 48), "batch": 4})
            training_cache[key] = train(short_recipe, out, **options), out.absolute()
        result, cached_directory = training_cache[key]
        if cached_directory != out.absolute():
            shutil.copytree(cached_directory, out, dirs_exist_ok=True)
        return result

    monkeypatch.setattr(training, "train", train_one_epoch)
    monkeypatch.setattr(benchmarking, "ZOO_DIRECTORY", SimpleNamespace(glob=lambda _: [patch_model_file]))
