import os
import shutil
import subprocess

import pytest

from tests import tiny
from tests.kubernetes.control_plane import api_server, controllers
from tests.kubernetes.release import KAFKA, Release
from tests.kubernetes.stand_in.network import NODE_ADDRESS, create_bridge
from tests.kubernetes.stand_in.node import StandInNode
from tests.services_rig import SCRIPT


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    create_bridge()
    (folder / "kafka.properties").write_text(f"listeners=PLAINTEXT://{KAFKA},CONTROLLER://127.0.0.1:9093\n")
    variables = {"SERVICES_DIR": str(folder / "services"), "KAFKA_SETTINGS": str(folder / "kafka.properties")}
    subprocess.run([SCRIPT, "start", "kafka"], env=os.environ | variables, check=True)
    with api_server(folder, NODE_ADDRESS) as kubernetes:
        node = StandInNode(kubernetes, folder)
        with controllers(kubernetes):
            yield kubernetes, node


@pytest.fixture(scope="session")
def models(tmp_path_factory, target, student):
    """Two targets, and a draft for both."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(target, folder / "first")
    shutil.copytree(student, folder / "draft")
    tiny.write_checkpoint(folder / "second", num_hidden_layers=3)
    return folder


@pytest.fixture(scope="module")
def release(cluster, models, request):
    return Release(*cluster, request.path.stem.replace("_", "-"), models)
