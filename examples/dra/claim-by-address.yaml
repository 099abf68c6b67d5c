# One function, by its address.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: by-address
spec:
  devices:
    requests:
      - name: nic
        exactly:
          deviceClassName: pcie-agent.io
          selectors:
            - cel:
                expression: device.attributes["resource.kubernetes.io"].pciBusID == "0000:17:02.0"
