# For scripts that pass this path to nvidia-mig-parted. Given it, migd applies the layout again
# at every boot. On GPUs older than Hopper it also stops and restarts the clients named in
# /etc/migd/config.toml. To stop them on any GPU, pass hooks-default.yaml, which need not exist.
version: v1
hooks: {}
