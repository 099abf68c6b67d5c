apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: vlan100
  annotations:
    k8s.v1.cni.cncf.io/resourceName: example.com/netdev
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "vlan100",
      "type": "sriov",
      "vlan": 100,
      "ipam": { "type": "host-local", "subnet": "192.0.2.0/24" }
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: netdev-test
  annotations:
    k8s.v1.cni.cncf.io/networks: vlan100
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ip address show net1; exec sleep 3600"]
      resources:
        limits:
          example.com/netdev: 1
