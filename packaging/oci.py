#!/usr/bin/env python3
"""Packs a folder as an OCI archive with one layer. The same input gives the same bytes."""

import argparse
import gzip
import hashlib
import io
import json
import os
import tarfile
from datetime import datetime, timezone
from pathlib import Path

MEDIA = "application/vnd.oci.image"


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def encode(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def pack_layer(root: Path, epoch: int) -> bytes:
    def normalise(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", epoch
        return entry

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name, filter=normalise)
    return layer.getvalue()


def image_files(args: argparse.Namespace, epoch: int) -> dict[str, bytes]:
    files = {"oci-layout": encode({"imageLayoutVersion": "1.0.0"})}

    def blob(kind: str, data: bytes) -> dict[str, object]:
        name = digest(data)
        files[f"blobs/{name.replace(':', '/')}"] = data
        return {"mediaType": f"{MEDIA}.{kind}", "digest": name, "size": len(data)}

    layer = pack_layer(args.root, epoch)
    platform = {"os": "linux", "architecture": args.arch}
    labels = {"title": args.name, "version": args.version}
    process: dict[str, object] = {"Labels": {f"org.opencontainers.image.{key}": text for key, text in labels.items()}}
    if args.entrypoint:
        process |= {"Entrypoint": [args.entrypoint], "Env": ["PATH=/usr/local/bin:/usr/bin"]}
    config = {
        **platform,
        "created": datetime.fromtimestamp(epoch, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "config": process,
        "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.manifest.v1+json",
        "config": blob("config.v1+json", encode(config)),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 0 if args.quick else 9, mtime=0))],
    }
    entry = {
        **blob("manifest.v1+json", encode(manifest)),
        # Talos's imager passes over an entry that names no platform.
        "platform": platform,
        "annotations": {"org.opencontainers.image.ref.name": f"{args.name}:{args.version}"},
    }
    files["index.json"] = encode({"schemaVersion": 2, "mediaType": f"{MEDIA}.index.v1+json", "manifests": [entry]})
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--name", required=True)
    parser.add_argument("--version", required=True)
    parser.add_argument("--arch", required=True, choices=["amd64", "arm64"])
    parser.add_argument("--entrypoint")
    parser.add_argument("--quick", action="store_true", help="do not compress")
    args = parser.parse_args()

    epoch = int(os.environ.get("SOURCE_DATE_EPOCH", "0"))
    with tarfile.open(args.archive, "w") as archive:
        for name, data in sorted(image_files(args, epoch).items()):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(data), epoch
            archive.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    main()
