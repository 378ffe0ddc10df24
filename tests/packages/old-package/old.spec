Name: nvidia-mig-manager
Version: 0.15.0
Release: 1
Summary: Stand-in for tests
License: Apache-2.0
BuildArch: noarch

%description
The paths of nvidia-mig-manager, and what its scriptlets do to them.

%install
%{_sourcedir}/install %{buildroot}

%posttrans
systemctl enable nvidia-mig-manager.service
ln -s hooks-default.yaml /etc/nvidia-mig-manager/hooks.yaml

%preun
systemctl disable nvidia-mig-manager.service
rm -f /etc/nvidia-mig-manager/hooks.yaml /etc/nvidia-mig-manager/config.yaml

%files
/usr/bin/*
/usr/lib/systemd/system/*
/etc/nvidia-mig-manager
%config /etc/systemd/system/nvidia-mig-manager.service.d/override.conf
