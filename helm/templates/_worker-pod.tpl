{{/* A change to anything here replaces the workers. */}}
{{- define "reknit.workerPod" -}}
{{- $worker := .Values.worker -}}
{{- $resources := deepCopy $worker.resources -}}
{{- $tolerations := $worker.tolerations -}}
{{- if $worker.gpu -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $worker.gpuResource 1)) -}}
{{- $tolerations = append $tolerations (dict "key" $worker.gpuResource "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
metadata:
  {{- $labels := printf "%s\n%s" (include "reknit.selector" (list . "worker")) (include "reknit.noMeshLabels" .) | fromYaml }}
  labels: {{- toYaml (merge $labels $worker.podLabels) | nindent 4 }}
  annotations: {{- include "reknit.podAnnotations" (list . 7472 $worker.podAnnotations) | nindent 4 }}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: {{ int $worker.gracePeriodSeconds }}
  # The pod's first process then reaps what a killed program leaves behind.
  shareProcessNamespace: true
  enableServiceLinks: false
  automountServiceAccountToken: {{ not (empty $worker.serviceAccountName) }}
  {{- range $key := list "serviceAccountName" "priorityClassName" "runtimeClassName" "nodeSelector" "affinity" }}
  {{- with get $worker $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  tolerations: {{ toJson $tolerations }}
  securityContext: {{ toJson $worker.podSecurityContext }}
  containers:
    - name: worker
      image: {{ $worker.image | default (include "reknit.image" .) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [reknit, worker]
      args:
        - --name=$(WORKER_POD)
        - --label=index=$(WORKER_INDEX),node=$(WORKER_NODE),host=$(WORKER_NODE),zone=$(WORKER_ZONE)
        {{- range $key, $value := $worker.labels }}
        - {{ printf "--label=%s=%s" $key $value | quote }}
        {{- end }}
        - --device={{ ternary "cuda:0" "cpu" $worker.gpu }}
        - --advertise=$(WORKER_IP)
        - --metrics=:7472
        - --restarts={{ int $worker.restarts }}
        - --connect-timeout=1h
        - --drained-status=75
        - --
        {{- range $worker.command }}
        - {{ ternary (toJson .) (toString .) (kindIs "float64" .) | quote }}
        {{- end }}
      envFrom:
        - configMapRef: { name: {{ include "reknit.name" . }}-worker }
        {{- range $worker.envFrom }}
        - {{ toJson . }}
        {{- end }}
      env:
        - name: WORKER_INDEX
          valueFrom: { fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" } }
        - name: WORKER_POD
          valueFrom: { fieldRef: { fieldPath: metadata.name } }
        - name: WORKER_NODE
          valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
        - name: WORKER_ZONE
          valueFrom: { fieldRef: { fieldPath: "metadata.labels['topology.kubernetes.io/zone']" } }
        - name: WORKER_IP
          valueFrom: { fieldRef: { fieldPath: status.podIP } }
        - { name: REKNIT_COORDINATOR, value: {{ include "reknit.addresses" (list . "coordinator" "HOST:7470") | quote }} }
        - { name: REKNIT_JOB, value: {{ include "reknit.job" . | quote }} }
        - { name: REKNIT_TOKEN_FILE, value: /run/reknit/token }
        - { name: REKNIT_LOG, value: {{ .Values.logs.level }} }
        - { name: REKNIT_LOG_FORMAT, value: {{ .Values.logs.format }} }
        {{- if .Values.checkpoints.enabled }}
        - { name: REKNIT_CHECKPOINT_DIR, value: {{ printf "/checkpoints/%s" (include "reknit.job" .) | quote }} }
        {{- with .Values.checkpoints.every }}
        - { name: REKNIT_CHECKPOINT_EVERY, value: "{{ int . }}" }
        {{- end }}
        {{- with .Values.checkpoints.keep }}
        - { name: REKNIT_CHECKPOINT_KEEP, value: "{{ int . }}" }
        {{- end }}
        {{- with .Values.checkpoints.keepEvery }}
        - { name: REKNIT_CHECKPOINT_KEEP_EVERY, value: "{{ int . }}" }
        {{- end }}
        {{- end }}
        {{- range $worker.env }}
        - {{ toJson . }}
        {{- end }}
      ports: [{ name: metrics, containerPort: 7472 }]
      resources: {{ toJson $resources }}
      securityContext: {{ toJson $worker.securityContext }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - { name: reknit-token, mountPath: /run/reknit, readOnly: true }
        - { name: reknit-shm, mountPath: /dev/shm }
        {{- if .Values.checkpoints.enabled }}
        - { name: reknit-checkpoints, mountPath: /checkpoints }
        {{- end }}
        {{- range $worker.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {{ include "reknit.tokenVolume" . | indent 6 | trim }}
    - name: reknit-shm
      emptyDir: { medium: Memory, sizeLimit: {{ quote $worker.shmSize }} }
    {{- if .Values.checkpoints.enabled }}
    - name: reknit-checkpoints
      persistentVolumeClaim:
        claimName: {{ .Values.checkpoints.existingClaim | default (printf "%s-checkpoints" (include "reknit.name" .)) | quote }}
    {{- end }}
    {{- range $worker.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
