{{- if eq .Values.engine "tekton" }}
{{- if or .Values.stepguard.lockdown.enabled .Values.stepguard.proxy.enabled }}
  {{- fail "A Task has no init containers, which lockdown and the proxy door's CA need. Use the shared gateway." }}
{{- end }}
{{- $pod := include "stepguard.sidecar" (list . "examples.pod") | fromJson }}
{{- $gateway := first $pod.spec.initContainers }}
apiVersion: tekton.dev/v1
kind: Task
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $pod.metadata.labels }}
spec:
  params:
    - {name: invoice, type: string, default: {{ quote .Values.invoice }}}
  steps: {{ toJson $pod.spec.containers }}
  # Steps wait for its readinessProbe. It has `args` and no `command`, because Tekton ends a sidecar by
  # swapping its image for one that has no such command.
  sidecars:
    - {{ set (omit $gateway "resources" "restartPolicy") "computeResources" $gateway.resources | toJson }}
  volumes: {{ toJson $pod.spec.volumes }}
{{- end }}
