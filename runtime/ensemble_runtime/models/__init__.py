"""Loading and running models. The only package that imports a framework, and it does so lazily."""

from ensemble_runtime import telemetry

# Python runs this before any module of the package, and so before any framework or model is imported.
# The client never imports the package, so it leaves its program's environment alone.
telemetry.turn_off()
