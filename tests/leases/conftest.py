import pytest

pytest.register_assert_rewrite("pool_host")

from pool_host import PoolHost  # noqa: E402


@pytest.fixture
def pool(hosts):
    """Makes a host whose GPUs are all pools."""
    return lambda gpus="2xH100-80GB", **options: PoolHost(hosts(gpus, driver_root=True, boot=False), **options)
