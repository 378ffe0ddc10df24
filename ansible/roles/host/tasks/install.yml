- name: Install migd from the host's repositories
  ansible.builtin.package:
    name: migd
  when: migd_package_file | length == 0

- name: Install migd from a file
  when: migd_package_file | length > 0
  vars:
    # It stays on the host, so that the next run finds nothing to do.
    migd_package_copy: /var/cache/migd-package{{ migd_package_file | splitext | last }}
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ migd_package_file }}"
        dest: "{{ migd_package_copy }}"
        mode: "0644"
      diff: false
      register: migd_copied

    - name: Install the deb
      ansible.builtin.apt:
        deb: "{{ migd_package_copy }}"
      when:
        - migd_package_copy.endswith('.deb')
        - not (ansible_check_mode and migd_copied is changed)

    - name: Install the rpm
      ansible.builtin.dnf:
        name: "{{ migd_package_copy }}"
        # The file comes from the controller, not from a repository with a key.
        disable_gpg_check: true
      when:
        - not migd_package_copy.endswith('.deb')
        - not (ansible_check_mode and migd_copied is changed)
