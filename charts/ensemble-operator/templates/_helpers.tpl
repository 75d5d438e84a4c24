{{- define "ensemble.name" -}}
{{- ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "ensemble.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ensemble.labels" -}}
{{ include "ensemble.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The metadata of an object in the release's namespace. */}}
{{- define "ensemble.metadata" -}}
name: {{ include "ensemble.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "ensemble.labels" . | nindent 2 }}
{{- end }}

{{- define "ensemble.subjects" -}}
- {kind: ServiceAccount, name: {{ include "ensemble.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{/* The operator's pods as a NetworkPolicy peer: autoscaling reads the model pods' metrics. */}}
{{- define "ensemble.peer" -}}
namespaceSelector:
  matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
podSelector:
  matchLabels: {{- include "ensemble.selector" . | nindent 4 }}
{{- end }}
