apiVersion: v1
kind: Pod
metadata:
  name: vf-test
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, 'echo "$PCIDEVICE_EXAMPLE_COM_VF"; ls /dev/vfio; trap exit TERM; sleep 3600 & wait']
      resources:
        limits:
          example.com/vf: 1
