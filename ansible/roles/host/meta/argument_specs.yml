argument_specs:
  main:
    short_description: Install migd and give the GPUs a MIG layout
    description: Installs, configures, applies, reboots if only that can set the MIG mode, and verifies. Needs root.
    options:
      migd_install:
        description: Whether to install the package.
        type: bool
        default: true
      migd_package_file:
        description: A .deb or .rpm on the controller. If empty, C(migd) comes from the host's own repositories.
        type: str
        default: ""
      migd_settings:
        description: migd's settings, written to C(/etc/migd/config.d/50-ansible.toml).
        type: dict
        default: {}
      migd_layouts:
        description: Lists of entries by name, as under C(mig-configs), written to C(/etc/migd/layouts.d/ansible.yaml).
        type: dict
        default: {}
      migd_layout:
        description: The layout to apply, by name or inline. If empty, no GPU is touched.
        type: str
        default: ""
      migd_wait_idle:
        description: How long to wait for processes, pods and Slurm jobs that are in the way, such as C(30m).
        type: str
        default: ""
      migd_force:
        description: Whether to go ahead although pods or Slurm jobs would be harmed, or their scheduler objects.
        type: bool
        default: false
      migd_reboot:
        description: When migd may reboot for the layout. If empty, the host's own C(reboot) setting decides.
        type: str
        choices: ["", never, if-idle, always]
        default: ""
      migd_reboot_timeout:
        description: Seconds to wait for the host to come back, and then again for its layout.
        type: int
        default: 1800
      migd_serving_timeout:
        description: Seconds to wait for every enabled service of the layout to be up, after which the host fails.
        type: int
        default: 900
