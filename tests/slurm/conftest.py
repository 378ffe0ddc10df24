import pytest

pytest.register_assert_rewrite("cluster", "job_node")

from cluster import Cluster  # noqa: E402


@pytest.fixture
def slurm(hosts):
    """`slurm(version, kind, layout)` makes a node that is in service."""
    return lambda *arguments, **options: Cluster(hosts, *arguments, **options)
