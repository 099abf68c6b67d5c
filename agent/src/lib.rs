//! The daemon that owns a node's PCIe passthrough devices.
