apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: gpu-test
spec:
  domain:
    memory:
      guest: 4Gi
    devices:
      gpus:
        - name: gpu0
          deviceName: example.com/gpu
      disks:
        - name: root
          disk:
            bus: virtio
  volumes:
    - name: root
      containerDisk:
        image: quay.io/containerdisks/fedora:latest
