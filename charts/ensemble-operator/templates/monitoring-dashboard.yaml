{{- if .Values.monitoring.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/dashboard.yaml" | fromYamlArray }}
  {{- $targets := list }}
  {{- range $legend, $query := $panel.queries }}
    {{- $expr := $query | replace "$chosen" `namespace="$namespace", ensemble="$ensemble"` | replace "$window" "$__rate_interval" }}
    {{- $targets = append $targets (dict "refId" (printf "%c" (add 65 (len $targets))) "expr" $expr "legendFormat" $legend) }}
  {{- end }}
  {{- $panels = append $panels (dict
    "id" (add1 $index) "type" "timeseries" "datasource" $source "targets" $targets
    "title" $panel.title "description" ($panel.description | default "")
    "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)))
    "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)) }}
{{- end }}
{{- $variables := list
  (dict "name" "datasource" "type" "datasource" "query" "prometheus")
  (dict "name" "namespace" "type" "query" "datasource" $source "refresh" 2 "sort" 1
    "query" "label_values(ensemble_in_flight_bytes, namespace)")
  (dict "name" "ensemble" "type" "query" "datasource" $source "refresh" 2 "sort" 1
    "query" `label_values(ensemble_in_flight_bytes{namespace="$namespace"}, ensemble)`) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ensemble.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge dict .Values.monitoring.labels (include "ensemble.labels" . | fromYaml) (dict "grafana_dashboard" "1") | toJson }}
data:
  ensemble-serving.json: |
    {{- dict "uid" "ensemble-serving" "title" "Ensemble serving" "schemaVersion" 39 "refresh" "30s"
      "time" (dict "from" "now-1h" "to" "now") "templating" (dict "list" $variables) "panels" $panels
      | toPrettyJson | nindent 4 }}
{{- end }}
