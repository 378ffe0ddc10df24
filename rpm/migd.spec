# Build from the source tree: rpmbuild -bb --build-in-place rpm/migd.spec
# packaging/build defines "prebuilt", and passes portable binaries in BIN.
#
# The scriptlets are plain shell. systemd's macros are missing from Debian's rpmbuild, and
# elsewhere they expand to helpers of the building distribution, which the host may lack.

# Cargo strips the programs, which may be for another architecture.
%global debug_package %{nil}
%global _build_id_links none
%global __os_install_post %{nil}
%global units /usr/lib/systemd/system

Name: migd
Version: 0.2.0
Release: 1
Summary: Daemon that owns a host's NVIDIA MIG layout
License: Apache-2.0
BuildRequires: cargo make
Requires: systemd
Requires: (dbus or dbus-1 or dbus-broker)
Requires(post): coreutils systemd
Requires(preun): systemd
Requires(postun): systemd
Recommends: polkit

%description
migd partitions NVIDIA GPUs into Multi-Instance GPU (MIG) instances. It changes
only what differs, verifies the result, rolls back on failure, and restores the
layout at boot before its clients start. It needs no driver to install, and
changes no GPU until a layout is chosen. It is not an NVIDIA product.

%package mig-parted
Summary: Names and paths of nvidia-mig-manager, served by migd
BuildArch: noarch
Requires: migd >= %{version}
Requires(preun): coreutils diffutils
Requires(posttrans): coreutils grep systemd
Provides: nvidia-mig-manager = 1
# Not Obsoletes: `dnf upgrade` would then remove the old package, and its layout file, from a host that has not migrated.
Conflicts: nvidia-mig-manager < 1

%description mig-parted
Scripts that call nvidia-mig-parted, and units ordered after
nvidia-mig-manager.service or nvidia-gpu-reset.target, keep working on a host
that migd manages. Run "migctl migrate" to carry the old package's layout over.

%build
%{!?prebuilt:make build}

%install
make install DESTDIR=%{buildroot} ENABLE=no %{?prebuilt:BIN="$BIN" DOCS_TOOL="$DOCS_TOOL"}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions
install -D -m 644 -t %{buildroot}/usr/lib/systemd/system-preset rpm/80-migd.preset
packaging/mig-parted/install %{buildroot}
gzip -9n %{buildroot}/usr/share/man/man*/*

%post
if [ "$1" -eq 1 ]; then
    systemctl --no-reload preset migd.service mig-ready.service >/dev/null 2>&1 || :
    if [ -d /run/systemd/system ]; then
        # With this marker the daemon's first start is not a boot, so it leaves the GPUs alone.
        mkdir -p /run/migd && touch /run/migd/booted
        systemctl daemon-reload || :
        # The daemon cannot take its name until the bus has read its policy.
        if systemctl --quiet is-active dbus.service; then systemctl reload dbus.service || :; fi
        if systemctl --quiet is-enabled migd.service; then systemctl start migd.service || :; fi
    fi
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --no-reload disable migd.service mig-ready.service mig-node-agent.service >/dev/null 2>&1 || :
    if [ -d /run/systemd/system ]; then
        # The agent may take 16 minutes to stop. Neither this script nor the daemon's stop waits for it.
        systemctl stop --no-block --job-mode=ignore-dependencies mig-node-agent.service || :
        systemctl stop migd.service migd-slurm.service migd-slurm-sweep.service || :
        # The kernel would keep it until the next boot, with nobody to open a pool's devices again.
        /usr/bin/migd --remove-filter || :
    fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    if [ "$1" -ge 1 ]; then
        # Never the gate: that would restart whatever requires it.
        systemctl try-restart migd.service || :
        # After the daemon's restart, which would wait for these. The agent may take 16 minutes to stop.
        systemctl try-restart --no-block mig-node-agent.service migd-slurm.service migd-slurm-sweep.service || :
    fi
fi

# Last of all, because nvidia-mig-manager's own scriptlet deletes the two files that this creates.
%posttrans mig-parted
/usr/share/migd-mig-parted/setup install || :

%preun mig-parted
if [ "$1" -eq 0 ]; then /usr/share/migd-mig-parted/setup remove || :; fi

%postun mig-parted
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%files
%license LICENSE THIRD-PARTY-NOTICES
%dir /etc/migd
%dir /etc/migd/config.d
%dir /etc/migd/layouts.d
%config(noreplace) /etc/migd/config.toml
/usr/bin/mig*
%{units}/mig*.service
/usr/lib/systemd/catalog/migd.catalog
/usr/lib/systemd/system-generators/migd-generator
/usr/lib/systemd/system-preset/80-migd.preset
/usr/share/bash-completion/completions/migctl
/usr/share/dbus-1/*/org.nvidia.Mig1.*
/usr/share/fish/vendor_completions.d/migctl.fish
/usr/share/man/man*/mig*
/usr/share/migd
/usr/share/polkit-1/actions/org.nvidia.mig1.policy
/usr/share/zsh/site-functions/_migctl
%doc /usr/share/doc/migd

%files mig-parted
%license LICENSE
%config(noreplace) /etc/profile.d/migd-mig-parted.sh
/usr/bin/nvidia-mig-parted
%{units}/nvidia-mig-manager.service
%{units}/nvidia-gpu-reset.target
%{units}/multi-user.target.wants/nvidia-gpu-reset.target
/usr/lib/tmpfiles.d/migd-mig-parted.conf
/usr/share/man/man1/nvidia-mig-parted.1*
/usr/share/migd-mig-parted

%changelog
* Tue Dec 29 2026 The migd project <migd@packages.invalid> - 0.2.0-1
- Leases, small changes, top, the self-test and the Slurm integration.

* Fri Dec 25 2026 The migd project <migd@packages.invalid> - 0.1.0-1
- First release.
