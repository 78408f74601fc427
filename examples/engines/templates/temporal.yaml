{{- if eq .Values.engine "temporal" }}
{{- $pod := include "stepguard.sidecar" (list . "examples.pod") | fromJson }}
{{- $_ := set $pod.metadata.labels "app" .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: 2
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template: {{ toJson $pod }}
{{- end }}
