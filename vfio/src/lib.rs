//! The kernel's PCI, IOMMU and VFIO interfaces as typed calls.
