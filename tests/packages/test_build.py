"""The build script's guards, and the agent's image."""

import shutil
import subprocess
import tomllib

import pytest

from built import Image, build
from testhost import DRIVER_ROOT, PROJECT, checked

VERSION = tomllib.loads((PROJECT / "Cargo.toml").read_text())["package"]["version"]
NOTICES = "usr/share/doc/migd/THIRD-PARTY-NOTICES"


def test_the_package_sources_carry_the_crates_version():
    assert (PROJECT / "debian/changelog").read_text().startswith(f"migd ({VERSION}-")
    assert f"\nVersion: {VERSION}\n" in (PROJECT / "rpm/migd.spec").read_text()


def test_no_package_depends_on_a_driver(package_layer):
    folder = package_layer / "srv/packages"
    needs = [checked(["dpkg-deb", "--field", deb, "Depends", "Recommends"]) for deb in folder.glob("migd_*.deb")]
    needs += [checked(["rpm", "-qp", "--requires", rpm]) for rpm in folder.glob("migd-[0-9]*.rpm")]
    assert len(needs) == 4
    for text in needs:
        assert "libc" in text and "nvidia" not in text and "cuda" not in text


def test_every_package_with_programs_has_the_notices_of_their_crates(package_layer):
    folder = package_layer / "srv/packages"
    listers = {"migd_*.deb": ["dpkg-deb", "--contents"], "migd-[0-9]*.rpm": ["rpm", "-qpl"], "*.tar.gz": ["tar", "-tf"]}
    for pattern, lister in listers.items():
        assert f"{NOTICES}\n" in checked([*lister, next(folder.glob(pattern))]), pattern


def test_an_upgrade_of_all_rpms_does_not_replace_nvidia_mig_manager(package_layer):
    (rpm,) = (package_layer / "srv/packages").glob("migd-mig-parted-*-1.noarch.rpm")
    assert checked(["rpm", "-qp", "--obsoletes", rpm]) == ""
    assert "nvidia-mig-manager" in checked(["rpm", "-qp", "--conflicts", rpm])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "and the limit is 2.28"),
        (["-Wl,--no-as-needed", "-lgcc_s"], "needs libgcc_s.so.1"),
        (["-static"], "cannot open NVML"),
    ],
)
def test_programs_that_would_not_run_on_an_old_host_are_refused(tmp_path, flags, cause):
    for program in ("migd", "migctl", "mig-node-agent"):
        checked(["cc", "-x", "c", "-", "-o", tmp_path / program, *flags], input="int main() {}")
    command = [PROJECT / "packaging/build", "--bin", tmp_path, "--out", tmp_path / "out", "deb"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr
    assert list((tmp_path / "out").iterdir()) == []


def test_the_image_runs_its_programs_and_opens_a_mounted_driver(tmp_path_factory, stage):
    folder = build(tmp_path_factory.mktemp("image"), "image")
    (archive,) = folder.glob("migd-image-*.tar")
    image = Image(archive, folder / "root")
    assert image.entry["annotations"]["org.opencontainers.image.ref.name"] == f"migd:{VERSION}"
    assert (image.root / NOTICES).read_text() == (PROJECT / "THIRD-PARTY-NOTICES").read_text()

    def inside(*command):
        script = 'mount -t proc proc "$0/proc" && exec chroot "$0" "$@"'
        return checked(["unshare", "--mount", "--net", "--pid", "--fork", "sh", "-c", script, image.root, *command])

    assert VERSION in inside(*image.config["config"]["Entrypoint"], "--version")
    assert VERSION in inside("/usr/bin/migd", "--version")

    shutil.copytree(stage.driver / DRIVER_ROOT[1:], image.root, dirs_exist_ok=True)
    (image.root / "dev/null").touch()
    inside("/usr/bin/simctl", "init", "H100")
    inside("/usr/bin/migctl", "--direct", "apply", "all-1g.10gb")
    assert inside("/usr/bin/nvidia-smi", "-L").count("1g.10gb") == 7
