{{/* Short enough for the longest suffix. A name that is cut keeps a hash, so that it stays distinct. */}}
{{- define "reknit.name" -}}
{{- $name := ternary .Release.Name (printf "%s-reknit" .Release.Name) (contains "reknit" .Release.Name) -}}
{{- if or (gt (len $name) 36) (not (regexMatch "^[a-z][-a-z0-9]*$" $name)) -}}
{{- printf "r-%s-%s" ($name | replace "." "-" | trunc 27 | trimAll "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "reknit.job" -}}
{{ .Values.job.name | default .Release.Name }}
{{- end }}

{{- define "reknit.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* These take a list of the root and a component. */}}
{{- define "reknit.selector" -}}
app.kubernetes.io/name: reknit
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "reknit.labels" -}}
{{ include "reknit.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "reknit.metadata" -}}
name: {{ include "reknit.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "reknit.labels" . | nindent 2 }}
{{- end }}

{{/* The DNS names of a StatefulSet's pods, each put into a format. It takes the root, the component and the format. */}}
{{- define "reknit.addresses" -}}
{{- $root := index . 0 -}}
{{- $set := printf "%s-%s" (include "reknit.name" $root) (index . 1) -}}
{{- $all := list -}}
{{- range $number := until (int (get $root.Values (index . 1)).replicas) -}}
{{- $pod := printf "%s-%d" $set $number -}}
{{- $host := printf "%s.%s.%s.svc" $pod $set $root.Release.Namespace -}}
{{- $all = append $all (index $ 2 | replace "POD" $pod | replace "HOST" $host) -}}
{{- end -}}
{{- join "," $all -}}
{{- end }}

{{/* A sidecar would hide a peer's death, slow every collective, and keep a finished pod from completing. */}}
{{- define "reknit.noMeshLabels" -}}
sidecar.istio.io/inject: "false"
istio.io/dataplane-mode: none
{{- end }}

{{/* It takes the root, the port with metrics or 0, and the user's annotations. */}}
{{- define "reknit.podAnnotations" -}}
{{- $own := dict "sidecar.istio.io/inject" "false" "linkerd.io/inject" "disabled" -}}
{{- if and (first .).Values.monitoring.annotations (index . 1) -}}
{{- $_ := set $own "prometheus.io/scrape" "true" -}}
{{- $_ := set $own "prometheus.io/port" (toString (index . 1)) -}}
{{- end -}}
{{- toYaml (merge dict (last .) $own) -}}
{{- end }}

{{/* What the pods of coordinators and etcd share. It takes the root, the component and `hard` or `soft`. */}}
{{- define "reknit.servicePod" -}}
{{- $values := get (first .).Values (index . 1) -}}
{{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "reknit.selector" (initial .) | fromYaml)) -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
affinity:
  podAntiAffinity:
    {{- if eq (last .) "hard" }}
    requiredDuringSchedulingIgnoredDuringExecution: [{{ toJson $apart }}]
    {{- else }}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm: {{ toJson $apart }}
    {{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "reknit.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end }}

{{- define "reknit.tokenVolume" -}}
name: reknit-token
secret:
  secretName: {{ .Values.security.existingSecret | default (printf "%s-token" (include "reknit.name" .)) | quote }}
  defaultMode: 0440
  items: [{ key: token, path: token }]
{{- end }}

{{/* It takes the root, the component, and the budget as a line. */}}
{{- define "reknit.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "reknit.metadata" (initial .) | nindent 2 }}
spec:
  {{ last . }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "reknit.selector" (initial .) | nindent 6 }}
{{- end }}
