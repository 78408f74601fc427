{{- if eq .Values.shape "shared" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "stepguard.metadata" . | nindent 2 }}
spec:
  selector: {{ include "stepguard.selector" . }}
  ports:
    - {name: steps, port: 8470, targetPort: steps}
    {{- if .Values.gateway.proxy.enabled }}
    - {name: proxy, port: 8472, targetPort: proxy}
    {{- end }}
{{- if and .Values.shared.tls.enabled .Values.shared.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "stepguard.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "stepguard.tlsSecret" . }}
  issuerRef: {{ toJson .Values.shared.tls.issuerRef }}
  dnsNames:
    - {{ .Release.Name }}
    - {{ .Release.Name }}.{{ .Release.Namespace }}
    - {{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}
{{- end }}
