# shellcheck shell=bash disable=SC2034
# Shared by packaging/build, the scripts that it runs, and tests/install-tools.
#
# Each builder (deb, rpm, tarball, image, ../talos/build) makes one kind of package for one architecture.
# It gets ARCH, BIN (the binaries), WORK (an empty folder), OUT, RELEASE, QUICK and DOCS_TOOL in its environment.

umask 022
SOURCE=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
TOOLS=$(realpath -m "${MIGD_TOOLS:-$HOME/.cache/migd-tools}")
PROGRAMS=(migd migctl mig-node-agent)
# RHEL 8's.
OLDEST_GLIBC=2.28

say() { echo "packaging: $*" >&2; }
die() { say "$@"; exit 1; }

manifest_value() { sed -n "/^$1 = /{s/.*\"\(.*\)\"/\1/p;q}" "$SOURCE/Cargo.toml"; }
VERSION=$(manifest_value version)

# Debian, OCI and Talos share these names.
debian_arch() {
    case $1 in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) die "unknown architecture '$1': choose x86_64 or aarch64" ;;
    esac
}

portable_binaries() { echo "$SOURCE/target/portable/$1-unknown-linux-gnu/release"; }

# The newest glibc version that these programs ask for.
glibc_needed() { readelf --version-info --wide "$@" | grep -oP 'Name: GLIBC_\K[0-9.]+' | sort -V | tail -n 1; }

# Runs a command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || { echo "$output" >&2; die "$1 failed"; }
}

need_packages() {
    command -v apt-get >/dev/null || die "the packages are built on Debian or Ubuntu: use such a machine or container"
    local package missing=() sudo=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    say "installing ${missing[*]}"
    quietly "${sudo[@]}" apt-get update
    quietly "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y \
        --no-install-recommends "${missing[@]}"
}

need_python_packages() {
    if [[ ! -x $TOOLS/venv/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
        python3 -m venv "$TOOLS/venv"
    fi
    quietly "$TOOLS/venv/bin/pip" install "$@"
}

# dpkg-buildpackage and rpmbuild write into the tree that they build, so each gets its own.
copy_source() {
    mkdir -p "$1"
    tar -C "$SOURCE" -c --anchored --exclude='./.?*' --exclude=./{target,dist,tests} . | tar -C "$1" -x
}
