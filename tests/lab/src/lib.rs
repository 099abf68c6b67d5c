//! A real kernel and a real kubelet in a QEMU guest, and the scenarios that run there.
