# YAML reads an unquoted 0000:00:04.0 as 4.0, which in a layout file is the GPU with index 4.
- name: Refuse a PCI address that has become a number
  ansible.builtin.fail:
    msg: "in migd_layouts, YAML read a PCI address as the number {{ numbers | first }}; put the address in quotes"
  vars:
    entries: "{{ migd_layouts.values() | list | flatten | selectattr('devices', 'defined') | list }}"
    numbers: "{{ entries | map(attribute='devices') | list | flatten | select('float') | list }}"
  when: numbers | length > 0

- name: Install migd
  ansible.builtin.include_tasks: install.yml
  when: migd_install | bool

- name: Look for migctl, which check mode has not installed
  ansible.builtin.stat:
    path: /usr/bin/migctl
    get_checksum: false
  register: migd_program
  when: ansible_check_mode

- name: Configure migd and apply the layout
  when: not ansible_check_mode or migd_program.stat.exists
  vars:
    # The migctl that check mode has not upgraded may not know the new settings.
    migd_can_validate: "{{ not (ansible_check_mode and migd_copied | default({}) is changed) }}"
  block:
    - name: Validate the settings and layouts
      ansible.builtin.import_tasks: stage.yml
      when: migd_can_validate | bool

    - name: Say what check mode cannot foretell
      ansible.builtin.debug:
        msg: The package would change, so the plan below is that of the installed migd with its present settings.
      when: not migd_can_validate | bool

    - name: Configure migd
      ansible.builtin.import_tasks: configure.yml

    - name: Apply the layout
      ansible.builtin.include_tasks: apply.yml
      when: migd_layout | length > 0
  always:
    - name: Remove the copy of /etc/migd
      ansible.builtin.file:
        path: "{{ migd_stage.path }}"
        state: absent
      check_mode: false
      changed_when: false
      diff: false
      when: migd_stage.path is defined
