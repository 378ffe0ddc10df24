"""Test hosts for every folder of tests. See testhost.py."""

import os
import signal

import pytest

pytest.register_assert_rewrite("testhost", "host_checks", "ansible_runner", "ways_in")

from ansible_runner import Ansible  # noqa: E402
from testhost import Lab, Stage  # noqa: E402

# `make test-guest` names this folder, and so runs it.
collect_ignore = ["guest"]


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("stage"))


@pytest.fixture
def hosts(stage):
    """`hosts(gpus, migd=, driver_root=, boot=)` makes a fresh host that lasts for this test."""
    with Lab(stage) as lab:
        yield lab


@pytest.fixture(scope="module")
def module_hosts(stage):
    with Lab(stage) as lab:
        yield lab


@pytest.fixture(scope="session")
def ansible(tmp_path_factory):
    return Ansible(tmp_path_factory.mktemp("ansible"))


def pytest_configure():
    os.umask(0o022)
    # Unwind as on Ctrl-C, so that the hosts are destroyed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(f"journal of {host.name}", host.last_words()) for host in Lab.live]
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, tests that share a costly fixture go to one worker, and long ones start early."""
    unwanted = {"every_case": not os.environ.get("MIGD_EVERY_CASE"), "slow": os.environ.get("MIGD_QUICK")}
    unwanted["upgrade"] = not os.environ.get("MIGD_UPGRADE_FROM")
    left_out = [item for item in items if any(unwanted.get(marker.name) for marker in item.iter_markers())]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        if item.path.parent.name not in ("host", "kubelet", "services", "slurm"):
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        elif "module_hosts" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
