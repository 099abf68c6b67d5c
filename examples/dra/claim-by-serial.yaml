# One drive, on whichever node has it. Not every device has a serial, hence `.?` and `orValue`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: by-serial
spec:
  devices:
    requests:
      - name: drive
        exactly:
          deviceClassName: pcie-agent.io
          selectors:
            - cel:
                expression: device.attributes["pcie-agent.io"].?serial.orValue("") == "S64FNE0R801234"
