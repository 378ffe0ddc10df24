# shellcheck shell=sh
# The defaults that nvidia-mig-manager gives to login shells.
export MIG_PARTED_CONFIG_FILE="${MIG_PARTED_CONFIG_FILE:-/etc/nvidia-mig-manager/config.yaml}"
export MIG_PARTED_HOOKS_FILE="${MIG_PARTED_HOOKS_FILE:-/etc/nvidia-mig-manager/hooks.yaml}"
export MIG_PARTED_CHECKPOINT_FILE="${MIG_PARTED_CHECKPOINT_FILE:-/var/lib/nvidia-mig-manager/checkpoint.json}"
