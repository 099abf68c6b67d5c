apiVersion: sriovnetwork.openshift.io/v1
kind: SriovNetworkNodePolicy
metadata:
  name: dpdk
  namespace: sriov-network-operator
spec:
  resourceName: dpdk
  nodeSelector:
    feature.node.kubernetes.io/network-sriov.capable: "true"
  numVfs: 8
  deviceType: vfio-pci
  nicSelector:
    vendor: "8086"
    pfNames: ["ens1f0#0-3"]
---
apiVersion: sriovnetwork.openshift.io/v1
kind: SriovNetworkNodePolicy
metadata:
  name: netdev
  namespace: sriov-network-operator
spec:
  resourceName: netdev
  nodeSelector:
    feature.node.kubernetes.io/network-sriov.capable: "true"
  numVfs: 8
  mtu: 9000
  nicSelector:
    vendor: "8086"
    pfNames: ["ens1f0#4-7"]
