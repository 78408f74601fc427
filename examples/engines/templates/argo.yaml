{{- if eq .Values.engine "argo" }}
{{- $pod := include "stepguard.sidecar" (list . "examples.pod") | fromJson }}
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: {{ .Release.Name }}
spec:
  entrypoint: pay
  arguments:
    parameters: [{name: invoice, value: {{ quote .Values.invoice }}}]
  templates:
    - name: pay
      inputs:
        parameters: [{name: invoice}]
      retryStrategy:
        limit: "3"
        retryPolicy: OnFailure
        expression: asInt(lastRetry.exitCode) == 75
        backoff: {duration: 5s, factor: 2}
      metadata: {{ toJson $pod.metadata }}
      securityContext: {{ toJson $pod.spec.securityContext }}
      container: {{ first $pod.spec.containers | toJson }}
      # Not `sidecars`: Argo starts the main container without waiting for those.
      initContainers: {{ toJson $pod.spec.initContainers }}
      volumes: {{ toJson $pod.spec.volumes }}
      podSpecPatch: {{ pick $pod.spec "terminationGracePeriodSeconds" "imagePullSecrets" | toJson | quote }}
{{- end }}
