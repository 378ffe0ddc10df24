import pytest


@pytest.fixture
def gpu_host(hosts):
    """Makes a host with migd and a stand-in kubelet. `layout` is applied once it has booted."""

    def make(gpus="2xA100-80GB", *, settings="", layout=None, boot=True, **options):
        host = hosts(gpus, boot=False, **options)
        host.stand_in("kubelet.service")
        host.configure(settings)
        if boot:
            host.boot()
        if layout:
            host.migctl(f"apply {layout}")
        return host

    return make
