apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mig-node-agent
  namespace: gpu-operator
spec:
  template:
    spec:
      containers:
        - name: agent
          env:
            - {name: MIGD_DRAIN, value: evict}
