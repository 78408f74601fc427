{{/* A runner, as it would be without Stepguard. Each engine's example adds the sidecar with one include. */}}
{{- define "examples.pod" -}}
{{- $invoice := dict "job" .Values.invoice "argo" "{{inputs.parameters.invoice}}" "tekton" "$(params.invoice)" }}
{{- $isWorker := eq .Values.engine "temporal" -}}
spec:
  restartPolicy: {{ ternary "Always" "Never" $isWorker }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: {{ ternary "base" "main" (eq .Values.engine "airflow") }}
      image: {{ quote .Values.image }}
      command: [python, /app/{{ ternary "worker" "pay" $isWorker }}.py]
      env:
        - {name: BILLING_URL, value: {{ quote .Values.billingUrl }}}
        {{- with get $invoice .Values.engine }}
        - {name: INVOICE, value: {{ quote . }}}
        {{- end }}
        {{- if $isWorker }}
        - {name: TEMPORAL_ADDRESS, value: {{ quote .Values.temporalAddress }}}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: app, mountPath: /app}
  volumes:
    - {name: app, configMap: {name: {{ .Release.Name }}-app}}
{{- end }}
