- name: Write the settings
  ansible.builtin.template:
    src: settings.toml.j2
    dest: /etc/migd/config.d/50-ansible.toml
    mode: "0644"
  register: migd_settings_file

- name: Write the layouts
  ansible.builtin.template:
    src: layouts.yaml.j2
    dest: /etc/migd/layouts.d/ansible.yaml
    mode: "0644"
  when: migd_layouts | length > 0

- name: Remove layouts that are no longer wanted
  ansible.builtin.file:
    path: /etc/migd/layouts.d/ansible.yaml
    state: absent
  when: migd_layouts | length == 0

# Not a handler: the layout below needs the new settings. systemd reloads too, since they order the client units.
# A restart touches no client, and lets the sandbox see a [publish] folder that is new.
- name: Run migd with these settings, now and at every boot
  ansible.builtin.systemd:
    name: migd.service
    enabled: true
    state: "{{ 'restarted' if migd_settings_file is changed else 'started' }}"
    daemon_reload: "{{ migd_settings_file is changed }}"
