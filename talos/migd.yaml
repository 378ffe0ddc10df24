# The extension service `ext-migd`. Talos holds the boot until it runs, and reboots the node if it
# never does. So everything that it mounts or depends on exists on every node, with or without a GPU.
name: migd
container:
  entrypoint: /usr/bin/migd
  args: [--platform, talos]
  environment:
    # The container's own glibc comes first, to match its loader. The driver is in
    # /usr/local/lib from Talos 1.13, and in /usr/local/glibc/usr/lib before.
    - LD_LIBRARY_PATH=/usr/lib:/usr/local/lib:/usr/local/glibc/usr/lib
    - PATH=/usr/bin:/usr/local/bin
  security:
    # For GPU resets.
    writeableSysfs: true
  mounts:
    - {source: /dev, destination: /dev, type: bind, options: [rshared, rbind, rw]}
    # NVML and nvidia-smi.
    - {source: /usr/local, destination: /usr/local, type: bind, options: [bind, ro]}
    # The kernel module lists only the processes of the caller's PID namespace, so migd finds a GPU's users here.
    - {source: /proc, destination: /host/proc, type: bind, options: [bind, ro]}
    # Through these sockets a reset asks NVIDIA's daemons to let go. Fabric Manager's own /var/run is a folder on the node.
    - {source: /run/nvidia-persistenced, destination: /run/nvidia-persistenced, type: bind, options: [bind, ro]}
    - source: /run/nvidia-fabricmanager/nvidia-fabricmanager
      destination: /run/nvidia-fabricmanager
      type: bind
      options: [bind, ro]
    - {source: /run/migd, destination: /run/migd, type: bind, options: [bind, rw]}
    - {source: /var/lib/migd, destination: /var/lib/migd, type: bind, options: [bind, rw]}
    # kubelet's socket and checkpoint tell which pod holds which device. These are folders, since a restart of kubelet
    # replaces the files.
    - source: /var/lib/kubelet/pod-resources
      destination: /var/lib/kubelet/pod-resources
      type: bind
      options: [bind, ro]
    - source: /var/lib/kubelet/device-plugins
      destination: /var/lib/kubelet/device-plugins
      type: bind
      options: [bind, ro]
    - source: /system/run/machined/machine.sock
      destination: /system/run/machined/machine.sock
      type: bind
      options: [rbind, rw]
# Neither the driver nor `configuration: true` is listed: a node without them would never finish booting.
depends:
  - service: udevd
  # Starts after /var is mounted, and stops before it is unmounted.
  - service: cri
  - path: /system/run/machined/machine.sock
restart: always
