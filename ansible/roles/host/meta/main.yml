galaxy_info:
  author: The migd project
  description: Install migd and give the GPUs a MIG layout
  license: Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
