apiVersion: v1
kind: Pod
metadata:
  name: uses-a-claim
spec:
  resourceClaims:
    - name: nic
      resourceClaimName: by-address
  containers:
    - name: main
      image: docker.io/library/busybox
      command: [sh, -c, "env | grep ^PCI; ls /dev/vfio; sleep infinity"]
      resources:
        claims:
          - name: nic
