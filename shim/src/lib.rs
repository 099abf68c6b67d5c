//! Serves pcie-agent's pools to the kubelet as device plugins.
