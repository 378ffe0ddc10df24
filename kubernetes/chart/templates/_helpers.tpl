{{- define "migd.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* Not empty if migd runs in the agent's pod. */}}
{{- define "migd.inPod" -}}
{{ if has .Values.variant (list "in-pod" "driver-container") }}yes{{ end }}
{{- end }}

{{- define "migd.settings" -}}
{{ .Values.settings | default (.Files.Get (printf "files/%s.toml" .Values.variant)) }}
{{- end }}

{{- define "migd.labels" -}}
labels: {app.kubernetes.io/part-of: migd}
{{- end }}

{{- define "migd.pullSecrets" -}}
{{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
{{- end }}
{{- end }}

{{/* The agent's variables that have a value here, as YAML. `env` overrides them. */}}
{{- define "migd.variables" -}}
{{- $all := dict "CONFIG_FILE" "/layouts/config.yaml" "MIGD_LISTEN" ":9402" "MIGD_DRAIN" .Values.drain }}
{{- $_ := set $all "WITH_REBOOT" (toString .Values.withReboot) }}
{{- $_ := set $all "MIGD_MAX_CHANGING" (toString .Values.rollout.maxChanging) }}
{{- $_ := set $all "MIGD_MAX_FAILURES" (toString .Values.rollout.maxFailures) }}
{{- with .Values.pluginSelector }}{{ $_ := set $all "MIGD_PLUGIN_SELECTOR" . }}{{ end }}
{{- if include "migd.inPod" . }}{{ $_ := set $all "MIGD_RESTORE" "true" }}{{ end }}
{{- if eq .Values.variant "host" }}
{{- $_ := set $all "DBUS_SYSTEM_BUS_ADDRESS" "unix:path=/run/dbus/system_bus_socket" }}
{{- else }}
{{- $_ := set $all "MIGD_GUARD_BOOT" "true" }}
{{- $_ := set $all "MIGD_ADDRESS" "/run/migd/migd.sock" }}
{{- end }}
{{- mergeOverwrite $all (.Values.env | default dict) | toYaml }}
{{- end }}
