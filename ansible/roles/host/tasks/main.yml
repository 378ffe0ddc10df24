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
  block:
    - name: Configure migd
      ansible.builtin.import_tasks: configure.yml

    - name: Apply the layout
      ansible.builtin.include_tasks: apply.yml
      when: migd_layout | length > 0
