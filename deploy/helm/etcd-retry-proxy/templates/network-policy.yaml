{{- if .Values.networkPolicy.enabled }}
{{- $labelled := list (dict "podSelector" (dict "matchLabels" (dict "etcd-retry-proxy/client" "true"))) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "etcd-retry-proxy.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "etcd-retry-proxy.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with no peers would admit everyone.
  ingress:
    - ports:
        - port: 23790
      from: {{ .Values.networkPolicy.clients | default $labelled | toJson }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports:
        - port: 23791
      from: {{ toJson . }}
    {{- end }}
{{- end }}
