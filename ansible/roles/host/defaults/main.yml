# meta/argument_specs.yml describes these.
migd_install: true
migd_package_file: ""
migd_settings: {}
migd_layouts: {}
migd_layout: ""
migd_wait_idle: ""
migd_force: false
migd_reboot: ""
migd_reboot_timeout: 1800
migd_serving_timeout: 900
