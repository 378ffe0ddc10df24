apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mig-node-agent
  namespace: gpu-operator
spec:
  template:
    spec:
      # To see the processes on a GPU, and their pods.
      hostPID: true
      terminationGracePeriodSeconds: 120
      initContainers:
        # A sidecar: it starts before the agent and stops after it.
        - name: migd
          restartPolicy: Always
          image: migd:0.1.0
          command: [/usr/bin/migd, --platform, container]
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
      containers:
        - name: agent
          env:
            - {name: MIGD_ADDRESS, value: /run/migd/migd.sock}
            - {name: DBUS_SYSTEM_BUS_ADDRESS, $patch: delete}
          securityContext:
            appArmorProfile: null
          volumeMounts:
            - {mountPath: /run/dbus, $patch: delete}
            - {name: run, mountPath: /run/migd, readOnly: true}
      volumes:
        - {name: bus, $patch: delete}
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
        # Emptied by a reboot and not by a new pod, which is how migd tells the two apart.
        - name: run
          hostPath: {path: /run/migd, type: DirectoryOrCreate}
