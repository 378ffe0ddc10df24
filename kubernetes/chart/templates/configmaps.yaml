{{- if not .Values.layoutsConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: migd-layouts
  namespace: {{ .Release.Namespace }}
  {{ include "migd.labels" . }}
data:
  config.yaml: {{ .Values.layouts | default (.Files.Get "files/layouts.yaml") | toJson }}
{{- end }}
{{- if include "migd.inPod" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: migd-settings
  namespace: {{ .Release.Namespace }}
  {{ include "migd.labels" . }}
data:
  config.toml: {{ include "migd.settings" . | toJson }}
{{- end }}
