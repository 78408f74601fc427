{{/*
Prints a pod template (metadata and spec) with the sidecar added. It takes the calling chart's context and
the name of the template that holds the pod:

  template: {{ include "stepguard.sidecar" (list . "my-chart.pod") }}

The result is one line of JSON, so it needs no indenting.
*/}}
{{- define "stepguard.sidecar" -}}
{{- $settings := required "Give the stepguard-lib dependency `alias: stepguard` in Chart.yaml." (first .).Values.stepguard }}
{{- $pod := include (last .) (first .) | fromYaml }}
{{- if not $pod.spec }}
  {{- fail (printf "%s must be a pod template in YAML, with `spec` at its top. %s" (last .) (default "" $pod.Error)) }}
{{- end }}
{{- $spec := $pod.spec }}
{{- $ownInit := default list $spec.initContainers }}

{{- range concat $ownInit $spec.containers }}
  {{- include "stepguard.checkRunner" (dict "settings" $settings "spec" $spec "container" .) }}
  {{- include "stepguard.pointAtGateway" (dict "settings" $settings "container" .) }}
{{- end }}

{{- /* Ours come first, so that the pod's own init containers are guarded too. */}}
{{- $init := list (set (include "stepguard.container" $settings | fromYaml) "restartPolicy" "Always") }}
{{- $volumes := include "stepguard.volumes" $settings | fromYamlArray }}
{{- if $settings.proxy.enabled }}
  {{- $init = append $init (include "stepguard.trust" $settings | fromYaml) }}
  {{- $volumes = append $volumes (dict "name" "stepguard-trust" "emptyDir" (dict "medium" "Memory" "sizeLimit" "4Mi")) }}
{{- end }}
{{- if $settings.lockdown.enabled }}
  {{- $init = prepend $init (include "stepguard.lockdown" $settings | fromYaml) }}
{{- end }}
{{- $_ := set $spec "initContainers" (concat $init $ownInit) }}
{{- $_ = set $spec "volumes" (concat (default list $spec.volumes) $volumes) }}
{{- range $settings.image.pullSecrets }}
  {{- $_ = set $spec "imagePullSecrets" (append (default list $spec.imagePullSecrets) (dict "name" .) | uniq) }}
{{- end }}
{{- /* A sidecar gets SIGTERM after the other containers have ended, and only what is left of the period. */}}
{{- $_ = set $spec "terminationGracePeriodSeconds" (add (dig "terminationGracePeriodSeconds" 30 $spec) $settings.shutdownSeconds) }}
{{- $_ = set $pod "metadata" (merge (dict "labels" (dict "stepguard/release" $settings.release)) (default dict $pod.metadata)) }}
{{- toJson $pod }}
{{- end }}

{{/* Adds the gateway's address to a container, in place. A variable that the container sets itself is kept. */}}
{{- define "stepguard.pointAtGateway" -}}
{{- $added := dict "STEPGUARD_URL" "http://127.0.0.1:8470" }}
{{- if .settings.proxy.enabled }}
  {{- $_ := set $added "NODE_USE_ENV_PROXY" "1" }}
  {{- range list "HTTPS_PROXY" "https_proxy" "HTTP_PROXY" "http_proxy" }}{{ $_ := set $added . "http://127.0.0.1:8472" }}{{ end }}
  {{- range list "NO_PROXY" "no_proxy" }}{{ $_ := set $added . "localhost,127.0.0.1,::1" }}{{ end }}
  {{- range list "SSL_CERT_FILE" "REQUESTS_CA_BUNDLE" "CURL_CA_BUNDLE" "NODE_EXTRA_CA_CERTS" "AWS_CA_BUNDLE" "GIT_SSL_CAINFO" }}
    {{- $_ := set $added . "/etc/stepguard/trust/bundle.pem" }}
  {{- end }}
  {{- $mount := dict "name" "stepguard-trust" "mountPath" "/etc/stepguard/trust" "readOnly" true }}
  {{- $_ = set .container "volumeMounts" (append (default list .container.volumeMounts) $mount) }}
{{- end }}
{{- $own := default list .container.env }}
{{- range $own }}{{ $_ := unset $added .name }}{{ end }}
{{- $env := list }}
{{- range $name, $value := $added }}{{ $env = append $env (dict "name" $name "value" $value) }}{{ end }}
{{- $_ := set .container "env" (concat $env $own) }}
{{- end }}

{{/* Refuses a container that could read the gateway's secrets or, under lockdown, go round it. */}}
{{- define "stepguard.checkRunner" -}}
{{- $name := .container.name }}
{{- $context := default dict .container.securityContext }}
{{- $user := dig "runAsUser" (dig "runAsUser" nil (default dict .spec.securityContext)) $context }}
{{- if .spec.hostNetwork }}
  {{- fail "Remove hostNetwork: the gateway's loopback would be the node's, open to everything on it." }}
{{- end }}
{{- if eq (int $user) (int .settings.uid) }}
  {{- fail (printf "Container %s runs as the gateway's user. Give it another runAsUser, or change stepguard.uid." $name) }}
{{- end }}
{{- range .container.volumeMounts }}
  {{- if or (hasPrefix "stepguard-secret-" .name) (eq .name "stepguard-ca") }}
    {{- fail (printf "Container %s mounts %s, which is for the gateway alone." $name .name) }}
  {{- end }}
{{- end }}
{{- if .settings.lockdown.enabled }}
  {{- $capabilities := default dict $context.capabilities }}
  {{- $isPlain := and (has "ALL" (default list $capabilities.drop)) (empty (without (default list $capabilities.add) "NET_BIND_SERVICE")) }}
  {{- if or (kindIs "invalid" $user) $context.privileged (not $isPlain) }}
    {{- fail (printf "Container %s could go round the lockdown. Give it a runAsUser and `capabilities: {drop: [ALL]}`, and no privilege." $name) }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
Writes the roots that the pod's programs trust: the door's CA, and the others for tunnels. It starts once the
gateway is ready, so the CA exists.
*/}}
{{- define "stepguard.trust" -}}
{{- $gateway := include "stepguard.container" . | fromYaml -}}
name: stepguard-trust
{{ pick $gateway "image" "imagePullPolicy" "securityContext" "terminationMessagePolicy" | toYaml }}
args:
  - env
  - --policy=/etc/stepguard/policy/policy.yaml
  - --proxy=127.0.0.1:8472
  - --bundle=/etc/stepguard/trust/bundle.pem
env:
  # With callers, `env` wants a token for the URL that it prints. Only the bundle is used here.
  - {name: STEPGUARD_TOKEN, value: unused}
resources: {{ include "stepguard.initResources" . }}
volumeMounts: {{ append $gateway.volumeMounts (dict "name" "stepguard-trust" "mountPath" "/etc/stepguard/trust") | toJson }}
{{- end }}

{{- define "stepguard.initResources" -}}
{requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 256Mi}}
{{- end }}

{{- define "stepguard.lockdown" -}}
name: stepguard-lockdown
image: {{ include "stepguard.image" . | quote }}
imagePullPolicy: {{ .image.pullPolicy }}
args:
  - lockdown
  - --uid={{ int .uid }}
  {{- range .lockdown.allow }}
  - {{ printf "--allow=%s" . | quote }}
  {{- end }}
  {{- if .lockdown.allowApiServer }}
  - "--allow=tcp://[$(KUBERNETES_SERVICE_HOST)]:$(KUBERNETES_SERVICE_PORT)"
  {{- end }}
  {{- if .lockdown.allowDns }}
  - --allow-dns
  {{- end }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ include "stepguard.initResources" . }}
securityContext:
  # Kubernetes gives an added capability to root alone.
  runAsNonRoot: false
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL], add: [NET_ADMIN]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
