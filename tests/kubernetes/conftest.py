import os

import pytest

import container
import control_plane
import network
from kubelet import Kubelet
from services import Services
from support import LOGS


@pytest.fixture(scope="session")
def kubelet():
    if os.getpid() != 1:
        pytest.exit("start these tests with tests/kubernetes/run, which gives them namespaces of their own")
    os.umask(0o022)
    LOGS.mkdir()
    network.start()
    api = control_plane.start()
    Services(api)
    container.build_image()
    yield Kubelet(api)
    assert [log.name for log in LOGS.iterdir() if "panicked" in log.read_text()] == []
