{{- if or .Values.gateway.lockdown.enabled (and (eq .Values.shape "sidecar") .Values.gateway.proxy.enabled) }}
  {{- fail "This would have no effect. Set a sidecar's `lockdown` and `proxy` in the chart of its pod, under `stepguard`." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "stepguard.labels" . }}
data:
  policy.yaml: |
    {{- include "stepguard.policy" . | nindent 4 }}
  {{- range $name, $text := .Values.policyFiles }}
  {{- if eq $name "policy.yaml" }}{{ fail "Give the policy as `policy`, not in policyFiles." }}{{ end }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
