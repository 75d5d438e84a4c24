"""Runs before any test module, many of which import a framework directly."""

from ensemble_runtime import telemetry

telemetry.turn_off()
