# talosctl patch machineconfig --nodes NODE --patch @layout.yaml
apiVersion: v1alpha1
kind: ExtensionServiceConfig
name: migd
configFiles:
  - mountPath: /etc/migd/config.toml
    content: |
      layout = "inference"
  - mountPath: /etc/migd/layouts.d/site.yaml
    content: |
      version: v1
      mig-configs:
        inference:
          - devices: all
            mig-enabled: true
            mig-devices: {1g: 4, 3g: 1}
