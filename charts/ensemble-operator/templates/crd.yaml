{{- /* A template, because Helm never upgrades what lies in a chart's crds/ folder. */}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/ensembleservices.yaml" }}
{{- end }}
