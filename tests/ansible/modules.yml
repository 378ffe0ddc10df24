# GPUs 0 and 1 are H100s, and 2 is an A30. GPU 1 is busy.
- hosts: all
  gather_facts: false
  tasks:
    - name: Check mode predicts a change, and shows it
      migd.mig.layout: &inline
        name: "it's $HOME"
        entries:
          - devices: ["{{ address }}"]
            mig_devices: {1c.3g.40gb: 3, 1g: 1}
          - device-filter: 0x20B710DE
            mig-devices: {2g: 2}
      check_mode: true
      diff: true
      register: mig
      failed_when: >-
        mig is failed or mig is not changed or 'MIG off' not in mig.diff.before
        or '3g.40gb at 4, split into 1c+1c+1c' not in mig.diff.after

    - name: The apply makes that change
      migd.mig.layout: *inline
      register: mig
      failed_when: mig.result != 'applied' or mig is not changed or mig.report.layout != "it's $HOME"

    - name: And then none
      migd.mig.layout: *inline
      register: mig
      failed_when: mig.result != 'unchanged' or mig is changed or mig.reboot_required

    - name: Exact placements are passed on
      migd.mig.layout:
        entries: [{devices: [2], mig-instances: [{profile: 2g.12gb, start: 2}]}]
      check_mode: true
      diff: true
      register: mig
      failed_when: mig is failed or '2g.12gb at 0' in mig.diff.after or '2g.12gb at 2' not in mig.diff.after

    - name: A GPU is chosen by UUID
      migd.mig.layout: {name: all-4g, gpus: ["{{ uuid }}"]}

    - name: Saving what a GPU holds already is a change
      migd.mig.layout: {name: all-7g, gpus: [1]}
      register: mig
      failed_when: mig.result != 'unchanged' or mig is not changed

    - name: A busy GPU fails check mode
      migd.mig.layout: {name: all-1g}
      check_mode: true
      register: mig
      failed_when: mig.error_kind != 'InUse' or '4000123' not in mig.msg

    - name: And the apply
      migd.mig.layout: {name: all-1g}
      register: mig
      failed_when: mig.error_kind != 'InUse' or mig is changed or '4000123' not in mig.msg

    - name: An unquoted PCI address is explained
      migd.mig.layout:
        name: all-1g
        gpus:
          - 0000:17:00.0
      register: mig
      failed_when: "'in quotes' not in mig.msg"

    - name: A misspelt or doubled key of an entry is named
      migd.mig.layout: {entries: ["{{ item.entry }}"]}
      register: mig
      failed_when: mig.error_kind != 'InvalidArgs' or item.words not in mig.msg
      loop:
        - {entry: {mig_device: {1g: 1}}, words: mig_device}
        - {entry: {mig_devices: {1g: 1}, mig-devices: {2g: 1}}, words: keep one}

    - name: An empty list is not every GPU
      migd.mig.layout: {name: all-disabled, gpus: []}
      register: mig
      failed_when: mig.error_kind != 'InvalidArgs'

    - migd.mig.mig_facts:

    - ansible.builtin.assert:
        that:
          - ansible_facts.mig.state == 'ready' and ansible_facts.mig.busy
          - devices | map(attribute='profile') | sort == ['1c.3g.40gb'] * 3 + ['1g.10gb', '4g.24gb', '7g.80gb']
          - devices | map(attribute='uuid') | select('match', 'MIG-') | unique | length == 6
      vars:
        devices: "{{ ansible_facts.mig.instances }}"

    - name: A pool is made beside the instances
      migd.mig.layout:
        entries: [{devices: [0], on_demand: true, mig_devices: {1c.3g.40gb: 3, 1g: 1}}]

    - ansible.builtin.command: migctl acquire 2g --name infer

    - migd.mig.mig_facts:

    - ansible.builtin.assert:
        that:
          - ansible_facts.mig.leases | map(attribute='name') == ['infer'] and ansible_facts.mig.waiting == []
          - ansible_facts.mig.instances | selectattr('lease') | map(attribute='profile') == ['2g.20gb']
          - ansible_facts.mig.gpus | map(attribute='on_demand') == [true, false, false]

    - name: Check mode names a lease that is in the way
      migd.mig.layout: {name: all-7g, gpus: [0]}
      check_mode: true
      register: mig
      failed_when: mig.error_kind != 'InUse' or 'infer' not in mig.msg

    - ansible.builtin.command: migctl release infer

    - name: Give the host a kubelet that cannot be asked
      ansible.builtin.shell: >-
        mkdir -p /var/lib/kubelet/device-plugins && echo '{' >/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint

    - name: Check mode shows a scheduler's refusal, and offers the module's option
      migd.mig.layout: {name: all-2g, gpus: [2]}
      check_mode: true
      register: mig
      failed_when: "mig.error_kind != 'Vetoed' or 'kubelet cannot be asked' not in mig.msg or 'force: true' not in mig.msg"

    - name: Force overrides it
      migd.mig.layout: {name: all-2g, gpus: [2], force: true}
      register: mig
      failed_when: mig.result != 'applied' or 'kubelet cannot be asked' not in mig.report.forced[0]
