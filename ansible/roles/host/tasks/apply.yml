- name: Apply {{ migd_layout }}
  migd.mig.layout: &layout
    name: "{{ migd_layout }}"
    # Passed along because check mode has not written the layouts file.
    entries: "{{ migd_layouts[migd_layout] | default(omit) }}"
    wait_idle: "{{ migd_wait_idle | default(omit, true) }}"
    force: "{{ migd_force }}"
    settings_dir: "{{ migd_stage.path | default(omit) if ansible_check_mode else omit }}"
  register: migd_applied

# migd decides whether the host may reboot, and asks logind for a full reboot. Ansible only waits for the host.
- name: Have migd reboot to finish the layout
  ansible.builtin.reboot:
    reboot_command: /bin/sh -c {{ script | quote }}
    reboot_timeout: "{{ migd_reboot_timeout }}"
    # The connection may be back before the system bus is.
    test_command: systemctl is-active migd.service
  vars:
    options:
      - --selected-config={{ migd_layout }}
      - "{{ '--file=/etc/migd/layouts.d/ansible.yaml' if migd_layout in migd_layouts else '' }}"
      - "{{ '--reboot=' ~ migd_reboot if migd_reboot else '' }}"
      - "{{ '--wait-idle=' ~ migd_wait_idle if migd_wait_idle else '' }}"
      - "{{ '--force' if migd_force | bool else '' }}"
    script: >-
      migctl --json --no-ask-password apply {{ options | select | map('quote') | join(' ') }}
      | grep -q '"result": *"rebooting"'
  register: migd_rebooted
  # Where migd does not reboot, the tasks below give its reason.
  failed_when: migd_rebooted is failed and (migd_rebooted.rebooted or ansible_connection == 'local')
  when: migd_applied.reboot_required and not ansible_check_mode

- name: Verify the layout
  when: not ansible_check_mode
  block:
    - name: Wait for migd to settle
      migd.mig.mig_facts:
        wait: "{{ migd_reboot_timeout }}s"

    - name: Require a healthy host
      ansible.builtin.fail:
        msg: "migd is {{ ansible_facts.mig.state }}: {{ (ansible_facts.mig.problems + why) | unique | join('; ') }}"
      vars:
        why: "{{ [ansible_facts.mig.last_job.error.message | default('')] | select | list }}"
      when: ansible_facts.mig.state != 'ready'

    # migd has verified an apply already. A boot could have left the host ready with another layout.
    - name: Require that the boot brought {{ migd_layout }}
      migd.mig.layout: *layout
      check_mode: true
      register: migd_verified
      failed_when: migd_verified is failed or migd_verified is changed
      when: migd_applied.reboot_required

    # An apply waits only for the services that it starts, and a boot waits for none.
    - name: Require that every service is up
      ansible.builtin.command:
        argv: [migctl, wait, --serving, "--timeout={{ migd_serving_timeout }}s"]
      changed_when: false
      when: ansible_facts.mig.names | default([]) | length > 0
