{{- if eq .Values.engine "airflow" }}
{{- $pod := include "stepguard.sidecar" (list . "examples.pod") | fromJson }}
{{- $_ := set $pod.metadata "namespace" .Release.Namespace }}
# Put both files in Airflow's DAG folder.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dag
data:
  {{- (.Files.Glob "files/dag.py").AsConfig | nindent 2 }}
  pod.yaml: |
    {{- merge (dict "apiVersion" "v1" "kind" "Pod") $pod | toYaml | nindent 4 }}
{{- end }}
