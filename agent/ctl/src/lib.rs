//! The command line of pcie-agent.
