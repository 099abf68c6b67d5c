apiVersion: v1
kind: Pod
metadata:
  name: kata-test
spec:
  runtimeClassName: kata
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /sys/bus/pci/devices; exec sleep 3600"]
      resources:
        limits:
          example.com/pgpu: 1
