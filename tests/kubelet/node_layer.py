"""Builds the read-only layer that makes a test host a Kubernetes node: layer/, the programs and the images."""

import os
import shutil
from pathlib import Path

import built
from control_plane import CACHE
from testhost import DRIVER_ROOT, PROJECT, checked


def build(stage):
    """`PLUGIN=path` puts another device plugin, such as NVIDIA's own, in place of the small one."""
    folder = stage.folder / "kubelet"
    layer = folder / "layer"
    shutil.copytree(Path(__file__).parent / "layer", layer)
    for program in CACHE / "kubernetes/bin/kubelet", *(CACHE / "runtime/bin").iterdir():
        shutil.copy(program, layer / "usr/bin")
    if plugin := os.environ.get("PLUGIN"):
        shutil.copy(plugin, layer / "usr/bin/device-plugin")
    shutil.copytree(CACHE / "runtime/python", layer / "usr/lib/python3/dist-packages", dirs_exist_ok=True)
    (layer / "opt/cni/bin").mkdir(parents=True)
    for name in "ptp", "host-local", "loopback":
        shutil.copy(CACHE / "kubernetes/lib/cni" / name, layer / "opt/cni/bin")

    driver = shutil.copytree(stage.driver / DRIVER_ROOT[1:], folder / "driver")
    for command in ["init", "2xH100"], ["caps"]:
        checked([driver / "usr/bin/simctl", *command])
    shutil.copytree(driver / "proc/driver", layer / "opt/proc-driver")

    images = built.build(folder / "images", "image")
    pack_busybox(folder / "busybox", images / "busybox.tar")
    shutil.move(images, layer / "opt/images")
    return layer


def pack_busybox(root, archive):
    """One image for the sandboxes and the workloads. With the node's /usr mounted, it runs the node's programs."""
    (root / "bin").mkdir(parents=True)
    busybox = shutil.copy(CACHE / "runtime/bin/busybox", root / "bin")
    for applet in set(checked([busybox, "--list"]).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    for name in "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    (root / "tmp").mkdir()
    (root / "pause").write_text('#!/bin/sh\ntrap "exit 0" TERM INT\n/bin/sleep 2147483647 &\nwait\n')
    (root / "pause").chmod(0o755)
    options = "--quick --name busybox --version 1 --arch amd64 --entrypoint /pause"
    checked([PROJECT / "packaging/oci.py", root, archive, *options.split()])
