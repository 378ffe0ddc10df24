{{- $inPod := include "migd.inPod" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mig-node-agent
  namespace: {{ .Release.Namespace }}
  {{ include "migd.labels" . }}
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
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- if $inPod }}
      {{- $_ := set $annotations "checksum/settings" (include "migd.settings" . | sha256sum) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: mig-node-agent
      priorityClassName: system-node-critical
      # An idle agent stops at once. One in a change stays for the job's 15 minutes at most, to undo its pause.
      terminationGracePeriodSeconds: 960
      {{- include "migd.pullSecrets" . }}
      # The agent is what removes the start-up taint, and it must outlast any other to resume what it paused.
      tolerations:
        - operator: Exists
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            # Not nvidia.com/mig.capable: that comes from a pod which the taint holds back.
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/mig.config, operator: Exists}]
              - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
              # Its own label keeps the agent on a node whose request is removed.
              - matchExpressions: [{key: nvidia.com/migd.state, operator: Exists}]
      {{- if $inPod }}
      # To see the processes on a GPU, and their pods.
      hostPID: true
      initContainers:
        # A sidecar: it starts before the agent and stops after it.
        - name: migd
          restartPolicy: Always
          image: {{ include "migd.image" . }}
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
      {{- end }}
      containers:
        - name: agent
          image: {{ include "migd.image" . }}
          command: [/usr/bin/mig-node-agent]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: MIGD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: DEFAULT_GPU_CLIENTS_NAMESPACE
              {{- with .Values.operatorNamespace }}
              value: {{ quote . }}
              {{- else }}
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
              {{- end }}
            {{- range $name, $value := include "migd.variables" . | fromYaml }}
            - {name: {{ quote $name }}, value: {{ toJson $value }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9402}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 60
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            # The daemon takes changes from root. No capability is needed.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            # The runtimes' default profiles keep a container off the host's sockets.
            {{- if eq .Values.variant "host" }}
            appArmorProfile: {type: Unconfined}
            {{- end }}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: layouts, mountPath: /layouts, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if eq .Values.variant "host" }}
            - {name: bus, mountPath: /run/dbus, readOnly: true}
            {{- else }}
            - {name: run, mountPath: /run/migd, readOnly: true}
            {{- end }}
            {{- if ne .Values.variant "talos" }}
            - {name: etc, mountPath: /etc/migd, readOnly: true}
            {{- end }}
      # Folders and not sockets, which a restart replaces. A missing one is made, so that the agent starts and says
      # what the node lacks.
      volumes:
        - name: layouts
          configMap: {name: {{ .Values.layoutsConfigMap | default "migd-layouts" | quote }}}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletDir | clean | quote }}, type: DirectoryOrCreate}
        {{- if eq .Values.variant "host" }}
        - name: bus
          hostPath: {path: /run/dbus, type: DirectoryOrCreate}
        - name: etc
          hostPath: {path: /etc/migd, type: DirectoryOrCreate}
        {{- else }}
        # Emptied by a reboot and not by a new pod, which is how migd tells the two apart.
        - name: run
          hostPath: {path: /run/migd, type: DirectoryOrCreate}
        {{- end }}
        {{- if $inPod }}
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
        {{- end }}
