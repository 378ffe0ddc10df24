# Your own layouts, in mig-parted's format. all-1g.10gb, all-balanced and the like are generated and need no entry.
version: v1
mig-configs:
  all-disabled:
    - devices: all
      mig-enabled: false
