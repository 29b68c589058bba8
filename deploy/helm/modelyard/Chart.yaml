apiVersion: v2
name: modelyard
description: Quantize, deploy, stress-check, rank and tear down Hugging Face chat models.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
