{{- if not .Values.security.existingSecret }}
{{- $before := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "reknit.name" .)) }}
apiVersion: v1
kind: Secret
metadata: {{- include "reknit.metadata" (list . "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $before | quote }}
{{- end }}
