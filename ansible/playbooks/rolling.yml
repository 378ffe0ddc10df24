# ansible-playbook migd.mig.rolling -i inventory -e migd_layout=all-balanced
- name: Roll a MIG layout through the fleet
  hosts: "{{ migd_hosts | default('all') }}"
  become: true
  gather_facts: false
  serial: "{{ migd_serial | default(1) }}"
  # One failed or unreachable host ends the run, so a bad layout reaches one batch at most.
  any_errors_fatal: true
  roles:
    - migd.mig.host
