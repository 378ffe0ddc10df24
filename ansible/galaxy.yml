namespace: migd
name: mig
version: 0.2.0
readme: README.md
authors:
  - The migd project
description: Partition NVIDIA GPUs with MIG, through the migd daemon
license:
  - Apache-2.0
tags:
  - linux
  - infrastructure
  - gpu
  - nvidia
  - mig
build_ignore:
  - build
  - "*.tar.gz"
