# The host has the layout `serve`: chat with its service on a 3g, and spare on a 1g. GPU 1 has MIG off.
- hosts: all
  gather_facts: false
  vars:
    chat: {profile: 3g, name: chat, units: [chat]}
    whole: {devices: [1], mig_enabled: false, name: large, units: [large]}
    renamed: [{devices: [0], mig_instances: ["{{ chat }}", {profile: 1g, name: asr}]}]
    rebound: [{devices: [0], mig_instances: ["{{ chat }}", {profile: 1g, name: asr, units: [idle]}]}]
  tasks:
    - name: A name alone is a change in check mode
      migd.mig.layout: {name: serve, entries: "{{ renamed }}"}
      check_mode: true
      diff: true
      register: planned
      failed_when: >-
        planned is failed or planned is not changed or planned.report.changes
        or '3g.40gb at 4, as chat' not in planned.diff.before or 'as asr' in planned.diff.before
        or 'as asr' not in planned.diff.after or 'name spare: gone' not in planned.diff.after

    - name: And in the apply, with the same diff
      migd.mig.layout: {name: serve, entries: "{{ renamed }}"}
      diff: true
      register: mig
      failed_when: mig is failed or mig is not changed or mig.diff != planned.diff or mig.report.stopped

    - name: A unit alone is a change in check mode, although it is not enabled
      migd.mig.layout: {name: serve, entries: "{{ rebound }}"}
      check_mode: true
      diff: true
      register: planned
      failed_when: planned is failed or planned is not changed or 'saved layout changes' not in planned.diff.after

    - name: And in the apply, but not in a second one
      migd.mig.layout: {name: serve, entries: "{{ rebound }}"}
      register: mig
      failed_when: mig is failed or mig.changed != item
      loop: [true, false]

    - name: Nor in a second check
      migd.mig.layout: {name: serve, entries: "{{ rebound }}"}
      check_mode: true
      register: mig
      failed_when: mig is failed or mig is changed

    - name: A new service that does not come up fails the task
      migd.mig.layout: {name: serve, entries: ["{{ whole }}"]}
      register: mig
      failed_when: mig.error_kind != 'Degraded' or mig is not changed or 'large.service did not come up' not in mig.msg

    - migd.mig.mig_facts:

    - ansible.builtin.assert:
        that:
          - ansible_facts.mig.instances | map(attribute='name') | sort == ['asr', 'chat']
          - ansible_facts.mig.names | map(attribute='units.0.state') == ['stopped', 'active', 'failed']
