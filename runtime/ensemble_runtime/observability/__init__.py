"""What a pod tells about its own work: Prometheus metrics and OpenTelemetry spans."""
