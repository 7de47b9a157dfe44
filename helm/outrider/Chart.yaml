apiVersion: v2
name: outrider
description: An OpenAI-compatible serving cluster for language models that gets faster the longer it serves
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
