- name: Apply {{ migd_layout }}
  migd.mig.layout: &layout
    name: "{{ migd_layout }}"
    # Passed along because check mode has not written the layouts file.
    entries: "{{ migd_layouts[migd_layout] | default(omit) }}"
    wait_idle: "{{ migd_wait_idle | default(omit, true) }}"
  register: migd_applied

- name: Reboot to finish the layout
  when: migd_applied.reboot_required and not ansible_check_mode
  block:
    - name: See whether the GPUs are in use
      migd.mig.mig_facts:

    - name: Stop short of a reboot that is not allowed
      ansible.builtin.fail:
        msg: >-
          {{ migd_layout }} needs a reboot, but migd_reboot is {{ migd_reboot }}{{
          ' and a GPU is in use' if migd_reboot == 'if-idle' else '' }}.
          migd finishes the layout at the next boot; `migctl cancel` withdraws it.
      when: migd_reboot == 'never' or (migd_reboot == 'if-idle' and ansible_facts.mig.busy)

    # The reboot module would not honour them.
    - name: Look for shutdown inhibitors
      ansible.builtin.command:
        cmd: busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager BlockInhibited
      register: migd_inhibited
      changed_when: false

    - name: Stop short of a reboot that is inhibited
      ansible.builtin.fail:
        msg: >-
          {{ migd_layout }} needs a reboot, but shutdown is inhibited; see `systemd-inhibit --list`.
          migd finishes the layout at the next boot; `migctl cancel` withdraws it.
      when: "'shutdown' in migd_inhibited.stdout"

    - name: Reboot
      ansible.builtin.reboot:
        msg: Rebooting to change the MIG mode
        reboot_timeout: "{{ migd_reboot_timeout }}"
        # The connection may be back before the system bus is.
        test_command: systemctl is-active migd.service

- name: Verify the layout
  when: not ansible_check_mode
  block:
    - name: Wait for migd to settle
      migd.mig.mig_facts:
        wait: "{{ migd_reboot_timeout }}s"

    - name: Require a healthy host
      ansible.builtin.fail:
        msg: "migd is {{ ansible_facts.mig.state }}: {{ ansible_facts.mig.problems | join('; ') }}"
      when: ansible_facts.mig.state != 'ready'

    # migd has verified an apply already. A boot could have left the host ready with another layout.
    - name: Require that the boot brought {{ migd_layout }}
      migd.mig.layout: *layout
      check_mode: true
      register: migd_verified
      failed_when: migd_verified is failed or migd_verified is changed
      when: migd_applied.reboot_required
