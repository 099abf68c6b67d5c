groups:
  - name: pcie-agent
    rules:
      - alert: PCIeAgentDown
        expr: up{job="pcie-agent"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "pcie-agent on {{ $labels.instance }} does not answer, so no pod with a device can start there."
      - alert: PCIePoolNotRegistered
        expr: pcie_pool_registered == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The kubelet on {{ $labels.instance }} does not know {{ $labels.pool }}. See `agentctl status`."
      - alert: PCIeHeldUnitUnhealthy
        expr: pcie_unit_holder and on (instance, pool, device) pcie_unit_healthy == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds {{ $labels.device }}, which is unhealthy."
      - alert: PCIeProblem
        expr: pcie_problems{kind!~"notice|no-match"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a problem of kind {{ $labels.kind }}. See `agentctl status`."
      - alert: PCIeChangePending
        expr: pcie_pending_steps > 0
        for: 1d
        labels:
          severity: info
        annotations:
          summary: "A change on {{ $labels.instance }} has waited a day for a holder or a reboot."
      - alert: PCIePrepareSlow
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(pcie_prepare_seconds_bucket[30m]))) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Resets and hooks on {{ $labels.instance }} are nearing the kubelet's limit of 30 s."
