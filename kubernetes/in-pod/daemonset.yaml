# Written by kubernetes/render from chart/templates/daemonset.yaml. Edit that.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mig-node-agent
  namespace: gpu-operator
  labels: {app.kubernetes.io/part-of: migd}
spec:
  $patch: replace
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
      # To see the processes on a GPU, and their pods.
      hostPID: true
      initContainers:
        # A sidecar: it starts before the agent and stops after it.
        - name: migd
          restartPolicy: Always
          image: "migd:0.2.0"
          # Pods may start before this one at a boot, so the agent, which knows their devices, restores the layout.
          command: [/usr/bin/migd, --platform, container, --no-restore]
          env:
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            # For `kubectl exec ... -- migctl status`.
            - {name: MIGD_ADDRESS, value: /run/migd/migd.sock}
          resources:
            requests: {cpu: 5m, memory: 64Mi}
          securityContext:
            privileged: true
            runAsUser: 0
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # A container's own /dev lacks the nodes that appear after it starts.
            - {name: dev, mountPath: /dev}
            - {name: etc, mountPath: /etc/migd}
            - {name: settings, mountPath: /etc/migd/config.d, readOnly: true}
            - {name: state, mountPath: /var/lib/migd}
            - {name: run, mountPath: /run/migd}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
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
            - {name: "MIGD_ADDRESS", value: "/run/migd/migd.sock"}
            - {name: "MIGD_DRAIN", value: "none"}
            - {name: "MIGD_GUARD_BOOT", value: "true"}
            - {name: "MIGD_LISTEN", value: ":9402"}
            - {name: "MIGD_MAX_CHANGING", value: "1"}
            - {name: "MIGD_MAX_FAILURES", value: "3"}
            - {name: "MIGD_RESTORE", value: "true"}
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
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: layouts, mountPath: /layouts, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: run, mountPath: /run/migd, readOnly: true}
            - {name: etc, mountPath: /etc/migd, readOnly: true}
      # Folders and not sockets, which a restart replaces. A missing one is made, so that the agent starts and says
      # what the node lacks.
      volumes:
        - name: layouts
          configMap: {name: "migd-layouts"}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}
        # Emptied by a reboot and not by a new pod, which is how migd tells the two apart.
        - name: run
          hostPath: {path: /run/migd, type: DirectoryOrCreate}
        - name: settings
          configMap: {name: migd-settings}
        - name: host
          hostPath: {path: /, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # The saved choice and an interrupted job must outlive the pod, and the node's /etc may be read-only.
        - name: etc
          hostPath: {path: /var/lib/migd/etc, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/migd, type: DirectoryOrCreate}
