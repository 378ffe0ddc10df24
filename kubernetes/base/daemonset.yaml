apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mig-node-agent
  namespace: gpu-operator
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mig-node-agent
  updateStrategy:
    # No surge: a node must never run two agents.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mig-node-agent
    spec:
      serviceAccountName: mig-node-agent
      priorityClassName: system-node-critical
      # The agent is what removes the start-up taint, and it must outlast any other to resume what it paused.
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # Not nvidia.com/mig.capable: that comes from a pod which the taint holds back.
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/mig.config, operator: Exists}]
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              # Its own label keeps the agent on a node whose request is removed.
              - matchExpressions: [{key: nvidia.com/migd.state, operator: Exists}]
      containers:
        - name: agent
          image: migd:0.1.0
          command: [/usr/bin/mig-node-agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: DEFAULT_GPU_CLIENTS_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: CONFIG_FILE, value: /layouts/config.yaml}
            - {name: WITH_REBOOT, value: "false"}
            - {name: DBUS_SYSTEM_BUS_ADDRESS, value: "unix:path=/run/dbus/system_bus_socket"}
          resources:
            requests: {cpu: 5m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            # The daemon takes changes from root. No capability is needed.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            # The runtimes' default profiles keep a container off the host's bus.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: layouts, mountPath: /layouts, readOnly: true}
            - {name: bus, mountPath: /run/dbus, readOnly: true}
            - {name: etc, mountPath: /etc/migd, readOnly: true}
      volumes:
        - name: layouts
          configMap: {name: migd-layouts}
        # The folder and not the socket, which a restart of the bus replaces.
        - name: bus
          hostPath: {path: /run/dbus, type: Directory}
        - name: etc
          hostPath: {path: /etc/migd, type: Directory}
