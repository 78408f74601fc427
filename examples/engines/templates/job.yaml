{{- if eq .Values.engine "job" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}
spec:
  backoffLimit: 3
  # Without these rules a Job runs its pod again after any failure, an unknown write included.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: main, operator: NotIn, values: [75]}
      - action: FailJob
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template: {{ include "stepguard.sidecar" (list . "examples.pod") }}
{{- end }}
