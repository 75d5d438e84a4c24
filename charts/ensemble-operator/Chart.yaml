apiVersion: v2
name: ensemble-operator
description: Serve several models as one, from an EnsembleService resource
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
