//! A fake kernel and a model kubelet, and the tests that run on them.
