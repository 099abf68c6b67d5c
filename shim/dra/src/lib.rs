//! Serves pcie-agent's pools through Dynamic Resource Allocation.
