import pytest

pytest.register_assert_rewrite("model_host")

from model_host import ModelHost  # noqa: E402


@pytest.fixture
def models(hosts):
    """Makes a host that is still off, with the stand-in for a model server."""
    return lambda gpus="2xH100-80GB", **options: ModelHost(hosts(gpus, boot=False, **options))
