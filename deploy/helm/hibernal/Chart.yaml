apiVersion: v2
name: hibernal
description: "A runtime for AI agents: sandboxed actors that suspend when idle and wake on request"
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
