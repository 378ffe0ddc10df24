# Makes a copy of /etc/migd as the role will leave it. Check mode does this too, and plans with the copy.
- name: Make a folder for the new settings and layouts
  ansible.builtin.tempfile:
    state: directory
    prefix: migd-settings.
  register: migd_stage
  check_mode: false
  changed_when: false

- name: Try the new files beside the host's others
  check_mode: false
  diff: false
  block:
    - name: Copy /etc/migd
      ansible.builtin.command:
        argv: [cp, --recursive, --dereference, /etc/migd/., "{{ migd_stage.path }}"]
      changed_when: false

    - name: Put the new files into the copy
      ansible.builtin.template:
        src: "{{ item.template }}"
        dest: "{{ migd_stage.path }}/{{ item.path }}"
        mode: "0644"
      loop:
        - {template: settings.toml.j2, path: config.d/50-ansible.toml}
        - {template: layouts.yaml.j2, path: layouts.d/ansible.yaml}
      changed_when: false

    - name: Validate the new layouts
      ansible.builtin.command:
        argv: [migctl, assert, --valid-config, --file, "{{ migd_stage.path }}/layouts.d/ansible.yaml"]
      changed_when: false
      when: migd_layouts | length > 0

    - name: Validate the new settings
      ansible.builtin.command:
        argv: [migctl, doctor, --settings, "{{ migd_stage.path }}"]
      changed_when: false
