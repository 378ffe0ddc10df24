# For scripts that pass this path to nvidia-mig-parted. Given it, migd stops and restarts
# the clients named in /etc/migd/config.toml, and applies the layout again at every boot.
version: v1
hooks: {}
