//! The kubelet's protocols, both sides. Public so that tests can play the kubelet.
#![allow(clippy::all, clippy::unwrap_used)]

pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}
