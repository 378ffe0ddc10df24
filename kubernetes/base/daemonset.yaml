# Written by kubernetes/render from chart/templates/daemonset.yaml. Edit that.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mig-node-agent
  namespace: gpu-operator
  labels: {app.kubernetes.io/part-of: migd}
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
      # An idle agent stops at once. One in a change stays for the job's 15 minutes at most, to undo its pause.
      terminationGracePeriodSeconds: 960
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
          image: "migd:0.2.0"
          command: [/usr/bin/mig-node-agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: MIGD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DEFAULT_GPU_CLIENTS_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: "CONFIG_FILE", value: "/layouts/config.yaml"}
            - {name: "DBUS_SYSTEM_BUS_ADDRESS", value: "unix:path=/run/dbus/system_bus_socket"}
            - {name: "MIGD_DRAIN", value: "none"}
            - {name: "MIGD_LISTEN", value: ":9402"}
            - {name: "MIGD_MAX_CHANGING", value: "1"}
            - {name: "MIGD_MAX_FAILURES", value: "3"}
            - {name: "WITH_REBOOT", value: "false"}
          ports:
            - {name: metrics, containerPort: 9402}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 60
            timeoutSeconds: 10
          resources: {"limits":{"memory":"128Mi"},"requests":{"cpu":"5m","memory":"32Mi"}}
          securityContext:
            # The daemon takes changes from root. No capability is needed.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            # The runtimes' default profiles keep a container off the host's sockets.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: layouts, mountPath: /layouts, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: bus, mountPath: /run/dbus, readOnly: true}
            - {name: etc, mountPath: /etc/migd, readOnly: true}
      # Folders and not sockets, which a restart replaces. A missing one is made, so that the agent starts and says
      # what the node lacks.
      volumes:
        - name: layouts
          configMap: {name: "migd-layouts"}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}
        - name: bus
          hostPath: {path: /run/dbus, type: DirectoryOrCreate}
        - name: etc
          hostPath: {path: /etc/migd, type: DirectoryOrCreate}
