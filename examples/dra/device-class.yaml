# Any unit of any pool with serve = "dra".
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: pcie-agent.io
spec:
  selectors:
    - cel:
        expression: device.driver == "pcie-agent.io"
