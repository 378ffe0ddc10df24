# For scripts that pass this path to nvidia-mig-parted. Nothing overwrites it.
# A name that is not here is looked up in /etc/migd/layouts.d, then among the layouts
# generated from the GPUs, such as all-disabled and all-balanced. `migctl layouts` lists them.
version: v1
mig-configs: {}
