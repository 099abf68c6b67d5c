# Two units of one pool, from one NUMA node.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: same-numa-node
spec:
  devices:
    requests:
      - name: nics
        exactly:
          deviceClassName: pcie-agent.io
          count: 2
          selectors:
            - cel:
                expression: device.attributes["pcie-agent.io"].?pool.orValue("") == "example.com/dpdk"
    constraints:
      - matchAttribute: pcie-agent.io/numaNode
