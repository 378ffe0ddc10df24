"""The built archive, against the rules of Talos's imager, extension loader and service loader."""

import os
import re
import stat
from pathlib import Path

import yaml

from testhost import BIN, PROJECT, checked


def test_the_imager_finds_the_platform(talos_image):
    assert talos_image.entry["platform"] == {key: talos_image.config[key] for key in ("os", "architecture")}
    assert talos_image.config["os"] == "linux"


def test_the_root_holds_a_manifest_and_a_rootfs_and_nothing_else(talos_image):
    assert sorted(path.name for path in talos_image.root.iterdir()) == ["manifest.yaml", "rootfs"]
    manifest = yaml.safe_load((talos_image.root / "manifest.yaml").read_text())
    assert manifest["version"] == "v1alpha1"
    metadata = manifest["metadata"]
    assert metadata["name"] == "migd"
    assert re.fullmatch(r"\d+\.\d+\.\d+", metadata["version"])
    assert metadata["author"] and metadata["description"]
    assert re.fullmatch(r">= v1\.\d+\.\d+", metadata["compatibility"]["talos"]["version"])


def test_every_file_is_plain_and_under_usr_local(talos_image):
    rootfs = talos_image.root / "rootfs"
    paths = list(rootfs.rglob("*"))
    assert rootfs / "usr/local/lib/containers/migd/usr/bin/migd" in paths
    assert rootfs / "usr/local/lib/containers/migd/usr/share/doc/migd/THIRD-PARTY-NOTICES" in paths
    for path in paths:
        mode = path.lstat().st_mode
        assert stat.S_ISLNK(mode) or (stat.S_ISDIR(mode) or stat.S_ISREG(mode)) and not mode & 0o002, path
        assert stat.S_ISDIR(mode) or path.is_relative_to(rootfs / "usr/local"), path


def test_the_service_spec_is_valid_and_cannot_stall_a_boot(talos_image):
    (file,) = (talos_image.root / "rootfs/usr/local/etc/containers").iterdir()
    assert file.suffix == ".yaml"
    spec = yaml.safe_load(file.read_text())
    container = spec["container"]
    assert set(spec) <= {"name", "container", "depends", "restart", "logToConsole"}
    assert set(container) <= {"entrypoint", "args", "environment", "mounts", "security"}
    assert (spec["name"], spec["restart"]) == ("migd", "always")

    machined = "/system/run/machined/machine.sock"
    on_every_node = [{"service": "udevd"}, {"service": "cri"}, {"path": machined}]
    assert spec["depends"] == on_every_node
    # Talos creates a missing source, but only where it can write. All of /run would bring kubelet's D-Bus relay.
    sources = {mount["source"] for mount in container["mounts"]}
    sockets = {"/run/nvidia-persistenced", "/run/nvidia-fabricmanager/nvidia-fabricmanager"}
    kubelet = {"/var/lib/kubelet/pod-resources", "/var/lib/kubelet/device-plugins"}
    assert kubelet <= sources
    assert sources - sockets - kubelet <= {"/dev", "/proc", "/usr/local", machined, "/run/migd", "/var/lib/migd"}


def test_each_form_of_kubelets_config_has_a_patch_with_the_taint_that_the_agent_removes():
    examples = PROJECT / "talos/examples"
    new, old = (yaml.safe_load((examples / f"startup-taint{end}.yaml").read_text()) for end in ("-1.14", ""))
    config = old["machine"]["kubelet"]["extraConfig"]
    assert new == {"apiVersion": "v1alpha1", "kind": "KubeletConfig", "config": config}
    (taint,) = config["registerWithTaints"]
    assert f"[default: {taint['key']}]" in " ".join(checked([BIN / "mig-node-agent", "--help"]).split())


def test_the_agents_pod_gets_migds_socket_and_never_kubelets_bus():
    tools = Path(os.environ.get("MIGD_TOOLS", Path.home() / ".cache/migd-tools"))
    rendered = checked([tools / "kubernetes/bin/kubectl", "kustomize", PROJECT / "talos/agent"])
    (daemon_set,) = [item for item in yaml.safe_load_all(rendered) if item["kind"] == "DaemonSet"]
    pod = daemon_set["spec"]["template"]["spec"]
    assert [volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume] == [
        "/var/lib/kubelet/pod-resources",
        "/run/migd",
    ]
    assert {"name": "MIGD_ADDRESS", "value": "/run/migd/migd.sock"} in pod["containers"][0]["env"]
    assert "dbus" not in str(pod).lower()
