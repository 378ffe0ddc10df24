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
            - {name: MIGD_ADDRESS, value: /run/migd/migd.sock}
            # On Talos that socket is a relay for kubelet alone.
            - {name: DBUS_SYSTEM_BUS_ADDRESS, $patch: delete}
          securityContext:
            appArmorProfile: null
          volumeMounts:
            - {mountPath: /run/dbus, $patch: delete}
            - {mountPath: /etc/migd, $patch: delete}
            - {name: run, mountPath: /run/migd, readOnly: true}
      volumes:
        - {name: bus, $patch: delete}
        # The config exists only inside the extension's container.
        - {name: etc, $patch: delete}
        - name: run
          hostPath: {path: /run/migd, type: Directory}
