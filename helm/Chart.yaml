apiVersion: v2
name: instep
description: An LLM serving cluster where the same request and seed give the same bits
type: application
version: 0.2.0
appVersion: "0.2.0"
# For the sleep action of a preStop hook.
kubeVersion: ">=1.30.0-0"
