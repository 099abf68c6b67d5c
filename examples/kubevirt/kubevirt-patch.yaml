# kubectl -n kubevirt patch kubevirt kubevirt --type merge --patch-file kubevirt-patch.yaml
# A merge replaces the whole list: add your other devices to it.
spec:
  configuration:
    permittedHostDevices:
      pciHostDevices:
        - pciVendorSelector: "10de:2330"
          resourceName: example.com/gpu
          externalResourceProvider: true
