{{- if eq .Values.shape "shared" }}
{{- $shared := .Values.shared }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stepguard.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ $shared.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "stepguard.selector" . }}
{{- if $shared.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "stepguard.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name }}}
  minReplicas: {{ $shared.replicas }}
  maxReplicas: {{ $shared.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: {{ quote $shared.autoscaling.targetCpu }}}
  behavior:
    # Each pod that goes interrupts its longest steps.
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
