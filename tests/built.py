"""Packages made from the binaries under test, by the real build script."""

import gzip
import hashlib
import json
import subprocess
import tarfile

from testhost import BIN, PROJECT, checked


def build(folder, *arguments):
    """Returns `folder`, with the packages in it."""
    # Symbols are half of a debug binary, and every package would copy them several times over.
    stripped = folder.parent / "stripped"
    if not stripped.exists():
        stripped.mkdir()
        for program in ("migd", "migctl", "mig-node-agent"):
            checked(["strip", "-o", stripped / program, BIN / program])
    checked([PROJECT / "packaging/build", "--quick", "--bin", stripped, "--out", folder, *arguments])
    return folder


class Image:
    """An OCI archive, with every digest verified and its layer unpacked into `root`."""

    def __init__(self, archive, root):
        with tarfile.open(archive) as tar:

            def blob(descriptor):
                data = tar.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}").read()
                assert (digest(data), len(data)) == (descriptor["digest"], descriptor["size"])
                return data

            assert json.load(tar.extractfile("oci-layout")) == {"imageLayoutVersion": "1.0.0"}
            (self.entry,) = json.load(tar.extractfile("index.json"))["manifests"]
            manifest = json.loads(blob(self.entry))
            self.config = json.loads(blob(manifest["config"]))
            (layer,) = [gzip.decompress(blob(layer)) for layer in manifest["layers"]]
        assert self.config["rootfs"]["diff_ids"] == [digest(layer)]
        self.root = root
        root.mkdir()
        subprocess.run(["tar", "-C", root, "-xp"], input=layer, check=True)


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
