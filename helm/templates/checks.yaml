{{- /* What values.schema.json cannot say. */ -}}
{{- $min := int .Values.job.minWorkers }}
{{- $start := int .Values.job.startWorkers | default $min }}
{{- $replicas := int .Values.worker.replicas }}
{{- if lt $start $min }}
{{- fail (printf "job.startWorkers (%d) is below job.minWorkers (%d)" $start $min) }}
{{- end }}
{{- if and .Values.job.maxWorkers (lt (int .Values.job.maxWorkers) $start) }}
{{- fail (printf "job.maxWorkers is below the %d workers that the job needs to start" $start) }}
{{- end }}
{{- if and .Release.IsInstall $replicas (lt $replicas $start) }}
{{- fail (printf "worker.replicas (%d) is below the %d that job.startWorkers or job.minWorkers asks for" $replicas $start) }}
{{- end }}
{{- if le (int .Values.worker.gracePeriodSeconds) (int .Values.coordinator.handoverSeconds) }}
{{- fail "worker.gracePeriodSeconds must be more than coordinator.handoverSeconds" }}
{{- end }}
{{- if and (or .Values.checkpoints.existingClaim .Values.checkpoints.every) (not .Values.checkpoints.enabled) }}
{{- fail "checkpoints.existingClaim and checkpoints.every need checkpoints.enabled" }}
{{- end }}
{{- with .Values.etcd.external }}
{{- if and (or .caSecret .clientCertSecret .credentialsSecret) (not .endpoints) }}
{{- fail "the secrets in etcd.external need etcd.external.endpoints" }}
{{- end }}
{{- if and (or .caSecret .clientCertSecret) (contains "http://" (join "," .endpoints)) }}
{{- fail "with a certificate, etcd.external.endpoints must begin with https://" }}
{{- end }}
{{- end }}
{{- $etcd := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-etcd" (include "reknit.name" .)) }}
{{- if and $etcd (or .Values.etcd.external.endpoints (ne (int $etcd.spec.replicas) (int .Values.etcd.replicas))) }}
{{- fail "etcd.replicas and the choice of etcd.external are fixed at the install: a change would lose the job's record" }}
{{- end }}
{{- if $etcd }}
{{- $claim := (first $etcd.spec.volumeClaimTemplates).spec }}
{{- if or (ne (dig "storageClassName" "" $claim) .Values.etcd.storageClass) (ne (dig "annotations" "reknit/size" "" $etcd.metadata) .Values.etcd.size) }}
{{- fail "etcd.size and etcd.storageClass are fixed at the install" }}
{{- end }}
{{- end }}
