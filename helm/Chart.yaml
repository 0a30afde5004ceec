apiVersion: v2
name: foredraft
description: Serves a language model with speculative decoding, from pools of drafters and verifiers that scale apart.
type: application
version: 0.1.0
appVersion: 0.1.0
# For the `sleep` action of preStop.
kubeVersion: ">=1.30.0-0"
