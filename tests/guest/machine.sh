#!/bin/bash
# The parts of a guest that need mounts. Needs root. ROOT is what `testhost.sh build-root` prints for the system guest.
#
#   build-module ROOT            compile the stand-in module, unless that is done; print the layer that holds it
#   make-disks ROOT DIR LAYERS   write the disks into DIR, from ROOT and the folders LAYERS, with colons between
#   emulate ROOT DIR [WORD...]   become QEMU, which boots DIR's disks with these words on the kernel's command line
#
# With GUEST_SELINUX set, make-disks labels the files. emulate ties the agent's port to standard input, which is a socket.
set -euo pipefail

# None of the mounts is seen outside, or outlives this process.
[[ ${GUEST_UNSHARED-} ]] || GUEST_UNSHARED=1 exec unshare --mount --propagation private "$0" "$@"

HERE=$(dirname "$(realpath "$0")")
# What costs an emulated CPU time at each boot, and has no bearing on migd.
MASKED=(getty.target serial-getty@.service timers.target e2scrub_reap.service modprobe@.service ldconfig.service
    systemd-hwdb-update.service systemd-firstboot.service systemd-journal-catalog-update.service systemd-sysusers.service
    systemd-binfmt.service systemd-pstore.service selinux-autorelabel-mark.service
    dev-hugepages.mount dev-mqueue.mount sys-kernel-debug.mount sys-kernel-tracing.mount)
# What only the compiler and the emulator need.
LEFT_OUT=(boot usr/include usr/src usr/lib/gcc usr/libexec/gcc usr/share/locale usr/share/man usr/share/qemu var/cache)

# Mounts the folders $1 at $MERGED, and keeps what is written there in memory.
merge() {
    local scratch=$ROOT.scratch
    mkdir -p "$scratch"
    mount -t tmpfs tmpfs "$scratch"
    mkdir "$scratch"/{upper,work,merged}
    MERGED=$scratch/merged
    # xino gives every file the same device number. setfiles passes over a file with another.
    mount -t overlay overlay -o "xino=on,lowerdir=$1,upperdir=$scratch/upper,workdir=$scratch/work" "$MERGED"
    mount -t proc proc "$MERGED/proc"
}

# Named after its source, so that a changed one is compiled anew.
build_module() {
    local layer
    layer=$ROOT.module-$(cat "$HERE"/module/* | sha256sum | cut -c-12)
    if [[ ! -f $layer/usr/lib/nvml-sim/nvidia.ko ]]; then
        merge "$ROOT"
        cp -r "$HERE/module" "$MERGED/module"
        chroot "$MERGED" sh -c 'make -C /lib/modules/*/build M=/module modules' >&2
        install -D -m 644 -t "$layer/usr/lib/nvml-sim" "$MERGED/module/nvidia.ko"
    fi
    echo "$layer"
}

make_disks() {
    local dir=$1 unit folder
    merge "$2:$ROOT"
    for unit in "${MASKED[@]}"; do ln -sf /dev/null "$MERGED/etc/systemd/system/$unit"; done
    # systemd takes a boot with no machine id for the first, and then enables every unit that has no preset.
    tr -d - </proc/sys/kernel/random/uuid >"$MERGED/etc/machine-id"
    mkdir -p "$MERGED/var/log/journal"
    for folder in "${LEFT_OUT[@]}"; do mount -t tmpfs -o mode=755 tmpfs "$MERGED/$folder"; done
    [[ -z ${GUEST_SELINUX-} ]] || chroot "$MERGED" setfiles -m -F -e /proc /etc/selinux/default/contexts/files/file_contexts /
    umount "$MERGED/proc"
    mkfs.ext4 -q -d "$MERGED" -E lazy_itable_init=0 "$dir/root.img" 2G
    mkfs.ext4 -q -d "$MERGED/var/lib/nvml-sim" "$dir/gpus.img" 32M
}

# The root disk is NVMe, which this kernel mounts with no initrd. The other is not, since two would be named in any order.
# A flush need not reach the outer disk, because a power cut kills only QEMU.
emulate() {
    local dir=$1 kernel=("$ROOT"/boot/vmlinuz-*)
    local words=(root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet mitigations=off no_timer_check cryptomgr.notests
        nowatchdog "modprobe.blacklist=ata_piix,ata_generic" nvme_core.io_timeout=900
        systemd.default_timeout_start_sec=900 systemd.default_device_timeout_sec=900 "${@:2}")
    mount --bind "$dir" "$ROOT/mnt"
    mount --rbind /dev "$ROOT/dev"
    mount -t proc proc "$ROOT/proc"
    exec chroot "$ROOT" qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 1 -m 1536 -nodefaults -display none -nic none \
        -kernel "${kernel[0]#"$ROOT"}" -append "${words[*]}" -device virtio-rng \
        -drive id=root,file=/mnt/root.img,format=raw,if=none,cache=unsafe -device nvme,serial=root,drive=root \
        -drive file=/mnt/gpus.img,format=raw,if=virtio,cache=unsafe \
        -chardev file,id=console,path=/mnt/console.log,append=on -serial chardev:console \
        -chardev socket,id=agent,fd=3 -device virtio-serial -device virtserialport,chardev=agent,name=agent \
        3<&0 </dev/null
}

ROOT=${2-}
case ${1-} in
build-module) build_module ;;
make-disks) make_disks "${@:3}" ;;
emulate) emulate "${@:3}" ;;
*) sed -n '2,8s/^# \?//p' "$0" >&2; exit 2 ;;
esac
