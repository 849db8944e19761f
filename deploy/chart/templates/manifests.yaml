{{- with .Values.proxy.manifests }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "portway.metadata" (merge (dict "name" "portway-manifests") $) | nindent 2 }}
data:
  {{- range $name, $text := . }}
  {{ printf "%s.yaml" $name | quote }}: {{ toJson $text }}
  {{- end }}
{{- end }}
