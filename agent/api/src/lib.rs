//! The gRPC protocol of pcie-agent, and its client.
