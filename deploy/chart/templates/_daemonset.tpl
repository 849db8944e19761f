{{/* The proxy in either role. Takes the chart's context with name, companion and port. */}}
{{- define "portway.daemonSet" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "portway.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .name }}
  minReadySeconds: 5
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.proxy.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .name }}
        app.kubernetes.io/part-of: portway
      {{- with .Values.proxy.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: portway
      hostNetwork: true
      # The cluster's DNS is behind a ClusterIP.
      dnsPolicy: Default
      {{- include "portway.placement" (merge (dict "pod" .Values.proxy) .) | nindent 6 }}
      {{- if eq .Values.replaceKubeProxy "labelled" }}
      {{- include "portway.affinity" (ternary "NotIn" "In" .companion) | nindent 6 }}
      {{- end }}
      {{- if .Values.proxy.tuneNode }}
      initContainers:
        # Loads modules and writes sysctls, so that the proxy needs no such rights.
        - name: tune-node
          {{- include "portway.image" . | nindent 10 }}
          args:
            - --init-only
            {{- include "portway.proxyArgs" . | trim | nindent 12 }}
          {{- include "portway.nodeName" . | nindent 10 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- with include "portway.configMount" . }}{{ . | nindent 12 }}{{ end }}
      {{- end }}
      containers:
        - name: portway
          {{- include "portway.image" . | nindent 10 }}
          args:
            {{- include "portway.proxyArgs" . | trim | nindent 12 }}
          {{- include "portway.nodeName" . | nindent 10 }}
          securityContext:
            {{- /* NET_RAW and the lock are for removing kube-proxy's iptables-legacy chains. */}}
            {{- include "portway.confined" (ternary (list "NET_ADMIN") (list "NET_ADMIN" "NET_RAW") .companion) | nindent 12 }}
          {{- /* On loopback, since kube-proxy's file may bind the port to that alone. */}}
          {{- include "portway.probes" (printf "host: 127.0.0.1, port: %v" .port) | nindent 10 }}
          resources:
            {{- toYaml .Values.proxy.resources | nindent 12 }}
          volumeMounts:
            {{- if not .companion }}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- end }}
            {{- with include "portway.configMount" . }}{{ . | nindent 12 }}{{ end }}
      volumes:
        {{- if .Values.proxy.tuneNode }}
        - name: modules
          hostPath: {path: /lib/modules}
        {{- end }}
        {{- if not .companion }}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- end }}
        {{- with include "portway.configVolume" . }}{{ . | nindent 8 }}{{ end }}
{{- end }}

{{- define "portway.proxyArgs" }}
{{- if .companion }}
- --companion
{{- end }}
- --hostname-override=$(NODE_NAME)
{{- include "portway.clusterArgs" . }}
{{- with .Values.apiServer }}
- {{ printf "--master=%s" . | quote }}
{{- end }}
{{- with .Values.backendCIDRs }}
- {{ join "," . | printf "--backend-cidrs=%s" | quote }}
{{- end }}
# What the kubelet gives a critical pod. Going lower takes a further capability.
- --oom-score-adj=-997
{{- range .Values.proxy.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "portway.nodeName" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
{{- end }}
