{{- $own := list . "worker" }}
{{- $pod := include "reknit.workerPod" . }}
{{- $revision := printf "%s%d" $pod (int .Values.worker.podRestarts) | sha256sum | trunc 6 }}
{{- $replicas := int .Values.worker.replicas }}
{{- if $replicas }}
# A Job, so that its pods can complete. Its pods' template cannot change, so an upgrade makes a new one and deletes this.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "reknit.name" . }}-worker-{{ $revision }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "reknit.labels" $own | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $replicas }}
  parallelism: {{ $replicas }}
  backoffLimitPerIndex: {{ int .Values.worker.podRestarts }}
  podFailurePolicy:
    rules:
      # A worker that was drained or evicted has not failed, and has not finished the job either.
      - action: Ignore
        onExitCodes: { containerName: worker, operator: In, values: [75] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template: {{- $pod | nindent 4 }}
---
{{- end }}
# These are not in the pods' template, so that they replace no worker when they change.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "reknit.metadata" $own | nindent 2 }}
data:
  REKNIT_MIN_WORKERS: "{{ int .Values.job.minWorkers }}"
  {{- with .Values.job.startWorkers }}
  REKNIT_START_WORKERS: "{{ int . }}"
  {{- end }}
  {{- with .Values.job.maxWorkers }}
  REKNIT_MAX_WORKERS: "{{ int . }}"
  {{- end }}
{{- if gt $replicas 1 }}
---
# Nodes may be drained all at once, and one holder of the state must stay.
{{ include "reknit.budget" (append $own "minAvailable: 1") }}
{{- end }}
{{- if and .Values.checkpoints.enabled (not .Values.checkpoints.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "reknit.metadata" (list . "checkpoints") | nindent 2 }}
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [{{ .Values.checkpoints.accessMode }}]
  {{- with .Values.checkpoints.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: { requests: { storage: {{ quote .Values.checkpoints.size }} } }
{{- end }}
