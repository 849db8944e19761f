{{- if and .Values.companions (ne .Values.replaceKubeProxy "everywhere") }}
{{ include "portway.daemonSet" (merge (dict "name" "portway-companion" "companion" true "port" 10266 "metricsPort" 10267) .) }}
{{- end }}
