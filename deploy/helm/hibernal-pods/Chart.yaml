apiVersion: v2
name: hibernal-pods
description: "Hibernal's Pod model: controllers for Agent Sandbox's resources, with no control plane or database"
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
