"""One guest for each file of tests, because a boot is costly."""

import pytest

pytest.register_assert_rewrite("channel", "guest", "host_checks", "slurm_node")

from guest import Guest  # noqa: E402
from testhost import Lab  # noqa: E402


@pytest.fixture(scope="module")
def guests(stage):
    """`guests(gpus)` makes a guest that is still off, and lasts for this file."""
    with Lab(stage, Guest) as lab:
        yield lambda gpus: lab(gpus, system="guest", boot=False)
