apiVersion: v1
kind: Pod
metadata:
  name: testpmd
spec:
  containers:
    - name: testpmd
      image: registry.example.com/dpdk # any image with dpdk-testpmd
      command:
        - sh
        - -c
        - exec dpdk-testpmd --in-memory -a "$PCIDEVICE_EXAMPLE_COM_DPDK" -- --total-num-mbufs 4096 --stats-period 10
      securityContext:
        capabilities:
          add: [IPC_LOCK]
      resources:
        limits:
          example.com/dpdk: 1
          hugepages-2Mi: 256Mi
          memory: 256Mi
