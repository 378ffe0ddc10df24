import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from built import build
from testhost import checked

OLD = Path(__file__).parent / "old-package"


class Deb:
    files = {"migd": "migd_*-{}_*.deb", "mig-parted": "migd-mig-parted_*-{}_all.deb", "old": "old.deb"}
    install_command = "dpkg --install --force-unsafe-io"
    remove_command = "dpkg --remove"

    def install(self, host, name="migd", release=1):
        """Returns what the package manager printed."""
        output = host.out(f"{self.install_command} /srv/packages/{self.files[name].format(release)} 2>&1")
        assert "failed" not in output.lower(), output
        return output

    def swap(self, host):
        """Replaces nvidia-mig-manager with migd-mig-parted, and returns what the package manager printed."""
        return self.install(host, "mig-parted")

    def remove(self, host, package="migd"):
        output = host.out(f"{self.remove_command} {package} 2>&1")
        assert "failed" not in output.lower(), output


class Rpm(Deb):
    files = {"migd": "migd-[0-9]*-{}.*.rpm", "mig-parted": "migd-mig-parted-*-{}.noarch.rpm", "old": "noarch/*.rpm"}
    # The test host is Debian, so rpm's database knows of no dependency.
    install_command = "rpm --upgrade --replacepkgs --nodeps"
    remove_command = "rpm --erase --nodeps"

    def swap(self, host):
        """Like `dnf install --allowerasing`, but in two transactions, which is all that rpm's command line offers."""
        self.remove(host, "nvidia-mig-manager")
        return super().swap(host)


def build_old_packages(out, work):
    shutil.copytree(OLD / "DEBIAN", work / "deb/DEBIAN")
    checked([OLD / "install", work / "deb"])
    checked(["dpkg-deb", "--root-owner-group", "--build", work / "deb", out / "old.deb"])
    macros = {"_topdir": work, "_dbpath": work / "db", "_sourcedir": OLD, "_rpmdir": out}
    checked(["rpmbuild", "-bb", *(f"--define={name} {value}" for name, value in macros.items()), OLD / "old.spec"])


@pytest.fixture(scope="session")
def package_layer(tmp_path_factory):
    """A layer for test hosts, with two revisions of the packages in /srv/packages."""
    layer = tmp_path_factory.mktemp("packages")
    out = layer / "srv/packages"
    out.mkdir(parents=True)
    build(out, "deb", "rpm")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda arguments: build(out, *arguments), (["--release", "2", "deb", "rpm"], ["tarball"])))
    build_old_packages(out, tmp_path_factory.mktemp("old"))
    return layer


@pytest.fixture(params=[Deb, Rpm])
def manager(request):
    return request.param()


@pytest.fixture
def bare_host(hosts, package_layer):
    """Makes a host with a running kubelet and no migd."""

    def make(gpus="2xH100"):
        host = hosts(gpus, migd=False, boot=False)
        host.layers.append(package_layer)
        host.stand_in("kubelet.service")
        host.boot()
        return host

    return make
