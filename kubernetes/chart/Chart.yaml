apiVersion: v2
name: migd
description: Keeps each node's NVIDIA GPUs at the MIG layout that its nvidia.com/mig.config label names
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
