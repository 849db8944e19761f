{{- if and (not .Values.companions) (ne .Values.replaceKubeProxy "everywhere") }}
# portway's rules outlive its pod, and would keep kube-proxy's from taking effect. This removes them
# once kube-proxy serves the node, and is ready when it has.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "portway.metadata" (merge (dict "name" "portway-hand-back") .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portway-hand-back
  template:
    metadata:
      labels:
        app.kubernetes.io/name: portway-hand-back
        app.kubernetes.io/part-of: portway
      annotations:
        kubectl.kubernetes.io/default-container: cleanup
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      {{- include "portway.placement" (merge (dict "pod" .Values.proxy) .) | nindent 6 }}
      {{- if eq .Values.replaceKubeProxy "labelled" }}
      {{- include "portway.affinity" "NotIn" | nindent 6 }}
      {{- end }}
      initContainers:
        - name: cleanup
          {{- include "portway.image" . | nindent 10 }}
          args:
            {{- if .Values.kubeProxyConfigMap }}
            - --config=/var/lib/kube-proxy/config.conf
            {{- end }}
            {{- range .Values.proxy.extraArgs }}
            - {{ quote . }}
            {{- end }}
            - cleanup
            - --after-kube-proxy
          securityContext:
            {{- include "portway.confined" (list "NET_ADMIN" "NET_RAW") | nindent 12 }}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- with include "portway.inputMounts" . | trim }}{{ . | nindent 12 }}{{ end }}
      containers:
        # A DaemonSet would start a container that ends again.
        - name: done
          {{- include "portway.image" . | nindent 10 }}
          command: [sleep, infinity]
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            {{- include "portway.confined" list | nindent 12 }}
          resources:
            requests:
              cpu: 1m
              memory: 4Mi
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- with include "portway.inputVolumes" . | trim }}{{ . | nindent 8 }}{{ end }}
{{- end }}
