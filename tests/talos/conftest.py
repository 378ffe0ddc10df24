import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("talos_node")

from built import Image, build  # noqa: E402
from talos_node import Node  # noqa: E402
from testhost import BIN, DRIVER_ROOT  # noqa: E402


@pytest.fixture(scope="session")
def talos_image(tmp_path_factory):
    folder = build(tmp_path_factory.mktemp("talos"), "talos")
    (archive,) = folder.glob("migd-talos-*.tar")
    return Image(archive, folder / "image")


@pytest.fixture
def node(talos_image, stage):
    # Not tmp_path, which is too long for a socket.
    folder = Path(tempfile.mkdtemp(prefix="talos-"))
    node = Node(folder, talos_image.root, BIN, stage.driver / DRIVER_ROOT[1:])
    yield node
    node.power_off()
    shutil.rmtree(folder)
