version: v1alpha1
metadata:
  name: migd
  version: "@VERSION@"
  author: The migd project
  description: Applies the NVIDIA MIG layout that the machine config names, at every boot.
  compatibility:
    talos:
      version: ">= v1.9.0"
