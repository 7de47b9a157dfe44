{{- define "outrider.name" -}}
{{- $name := ternary .Release.Name (printf "%s-outrider" .Release.Name) (contains "outrider" .Release.Name) -}}
{{- if gt (len $name) 40 }}{{ fail (printf "the name %s is over 40 characters, which leaves KubeRay too few" $name) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* Not app.kubernetes.io/name, which KubeRay's own selectors depend on. */}}
{{- define "outrider.selector" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: outrider
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "outrider.componentLabels" -}}
{{ include "outrider.selector" (index . 0) }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* Takes the root, a suffix for the name, and optionally more labels. */}}
{{- define "outrider.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "outrider.name" $root }}{{ index . 1 }}
  labels:
    {{- include "outrider.selector" $root | nindent 4 }}
    app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ $root.Release.Service }}
    {{- if gt (len .) 2 }}{{ with index . 2 }}{{ toYaml . | nindent 4 }}{{ end }}{{ end }}
{{- end }}

{{- define "outrider.secretName" -}}
{{ .Values.secrets.existingSecret | default (include "outrider.name" .) }}
{{- end }}

{{- define "outrider.servicesSecretName" -}}
{{ .Values.secrets.servicesSecret | default (printf "%s-services" (include "outrider.name" .)) }}
{{- end }}

{{- define "outrider.host" }}{{ (.Values.tls).host | default (include "outrider.name" .) }}{{ end }}
{{- define "outrider.scheme" }}{{ if (.Values.tls).secret }}https{{ else }}http{{ end }}{{ end }}

{{/* As in the CLI, only the default target comes with a draft model. Empty leaves a target its own MTP layer. */}}
{{- define "outrider.draft" -}}
{{- $isDefault := regexMatch `^HuggingFaceTB/SmolLM2-1\.7B-Instruct(-GGUF)?([:@].*)?$` .Values.model.target -}}
{{ .Values.model.draft | default (ternary "HuggingFaceTB/SmolLM2-135M-Instruct" "" $isDefault) }}
{{- end }}

{{/* Each is empty for false. */}}
{{- define "outrider.hasDraft" }}{{ if not (has (include "outrider.draft" . | lower) (list "" "none")) }}true{{ end }}{{ end }}
{{- define "outrider.isSplit" }}{{ if and (include "outrider.hasDraft" .) (eq .Values.placement "split") (without (splitList "," (include "outrider.draft" . | nospace)) "eagle" "mtp" "medusa" "self" "lookahead") }}true{{ end }}{{ end }}
{{- define "outrider.trains" }}{{ if and (include "outrider.hasDraft" .) .Values.learn (without (splitList "," (include "outrider.draft" . | nospace)) "self" "lookahead") }}true{{ end }}{{ end }}
{{- define "outrider.ownHeadRedis" }}{{ with .Values.head.faultTolerance }}{{ if and .enabled (not .redisAddress) }}true{{ end }}{{ end }}{{ end }}
{{- define "outrider.ownKafka" }}{{ if and (include "outrider.trains" .) (not .Values.kafka.servers) }}true{{ end }}{{ end }}

{{- define "outrider.workerRoles" -}}
gateway target{{ if include "outrider.isSplit" . }} draft{{ end }}{{ if include "outrider.trains" . }} trainer{{ end }}
{{- end }}

{{/* Takes a group's values. */}}
{{- define "outrider.replicasPerPod" }}{{ divf 1 (.gpus | default 1) | floor }}{{ end }}

{{/* Takes a user id. */}}
{{- define "outrider.podSecurity" -}}
# A Service called kafka would otherwise set KAFKA_PORT, which that image reads as an option.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "outrider.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "outrider.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "outrider.containerSecurity" . }}
{{- end }}

{{- define "outrider.pod" -}}
{{ include "outrider.podSecurity" 1000 }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end }}

{{/* Takes a variable, a Secret, a key, and whether it may be missing. */}}
{{- define "outrider.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}, optional: {{ index . 3 }}}
{{- end }}

{{- define "outrider.hubEnv" -}}
- {name: HF_HOME, value: /models}
{{- with .Values.modelCache.hubEndpoint }}
- {name: HF_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{ include "outrider.secretEnv" (list "HF_TOKEN" (include "outrider.secretName" .) "hub-token" true) }}
{{- end }}

{{- define "outrider.modelsVolume" -}}
- name: models
  {{- if .Values.modelCache.persistent }}
  persistentVolumeClaim:
    claimName: {{ .Values.modelCache.existingClaim | default (printf "%s-models" (include "outrider.name" .)) | quote }}
  {{- else }}
  emptyDir: {sizeLimit: {{ .Values.modelCache.size }}}
  {{- end }}
{{- end }}

{{/* The arguments of `outrider fetch`. An adapter that is given by its path needs no download. */}}
{{- define "outrider.models" -}}
{{ quote .Values.model.target }}{{ if include "outrider.hasDraft" . }}, {{ include "outrider.draft" . | quote }}{{ end }}
{{- with .Values.model.tokenizer }}, {{ printf "--tokenizer=%s" . | quote }}{{ end }}
{{- range .Values.model.loraModules }}{{ if not (isAbs .) }}, {{ printf "--lora=%s" . | quote }}{{ end }}{{ end }}
{{- end }}

{{/* Takes the root and a component. The head only builds the applications, so it needs no more than the files they name. */}}
{{- define "outrider.mountsCheckpoints" -}}
{{- $v := (index . 0).Values }}{{ $component := index . 1 -}}
{{- $isNamed := contains "/checkpoints/" (toJson (list $v.model $v.options $v.extraEnv)) -}}
{{- if and (not $v.checkpoints.url) (ne $component "prefetch") (or (ne $component "head") $isNamed) }}true{{ end -}}
{{- end }}

{{/* Takes the root, a component and its own affinity. Pods that share a ReadWriteOnce claim must share a node. */}}
{{- define "outrider.affinity" -}}
{{- $root := index . 0 }}{{ $v := $root.Values }}{{ $affinity := deepCopy (index . 2) }}{{ $sharers := list -}}
{{- $sharesModels := and $v.modelCache.persistent (eq $v.modelCache.accessMode "ReadWriteOnce") -}}
{{- range $component := list "head" "gateway" "target" "draft" "trainer" "prefetch" -}}
  {{- if or $sharesModels (and (include "outrider.mountsCheckpoints" (list $root $component)) (eq $v.checkpoints.accessMode "ReadWriteOnce")) -}}
    {{- $sharers = append $sharers $component -}}
  {{- end -}}
{{- end -}}
{{- if has (index . 1) $sharers -}}
  {{- $among := dict "key" "app.kubernetes.io/component" "operator" "In" "values" $sharers -}}
  {{- $selector := dict "matchLabels" (include "outrider.selector" $root | fromYaml) "matchExpressions" (list $among) -}}
  {{- $rules := $affinity.podAffinity | default dict }}{{ $key := "requiredDuringSchedulingIgnoredDuringExecution" -}}
  {{- $_ := set $rules $key (append (get $rules $key | default list) (dict "labelSelector" $selector "topologyKey" "kubernetes.io/hostname")) -}}
  {{- $_ := set $affinity "podAffinity" $rules -}}
{{- end -}}
{{- with $affinity }}affinity: {{ toJson . }}{{ end -}}
{{- end }}

{{/* Takes a map with accessMode, size and storageClass. */}}
{{- define "outrider.claim" -}}
accessModes: [{{ .accessMode | default "ReadWriteOnce" }}]
resources:
  requests: {storage: {{ .size }}}
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}
