{{- $engines := list "job" "argo" "argo-plugin" "tekton" "airflow" "temporal" }}
{{- if not (has .Values.engine $engines) }}
  {{- fail (printf "Set engine to one of: %s." (join ", " $engines)) }}
{{- end }}
{{- if ne .Values.engine "argo-plugin" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-app
data:
  {{- (.Files.Glob "files/{pay,worker}.py").AsConfig | nindent 2 }}
{{- end }}
