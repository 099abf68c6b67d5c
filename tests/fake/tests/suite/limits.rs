//! Requests past the limits, and clients that misbehave.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use pcie_agent_api::{Empty, OfferRequest, PlanRequest, PrepareRequest, Query, Units};
use pcie_fake::{Device, wait_until};
use tonic::{Code, Response};

use crate::support::*;

fn serving() -> Node {
    Node::new([Device::accelerator(A)], &(accelerators() + "reset = \"never\"")).with_agent()
}

#[test]
fn others_have_no_right_to_the_socket() {
    assert_eq!(serving().socket().metadata().unwrap().permissions().mode() & 0o007, 0);
}

#[test]
fn requests_past_the_limits_of_size_and_count_are_refused() {
    let node = serving();
    let plan = |bytes| {
        let request = PlanRequest { text: Some("#".repeat(bytes)), ..PlanRequest::default() };
        node.call(async |agent| agent.get_plan(request).await).unwrap_err()
    };
    assert_mentions(plan(3 << 19).message(), &["1 MiB"]);
    assert_mentions(plan(9 << 20).message(), &["limit"]);

    let query = Query { subject: "x".repeat(2000) };
    let mut named = tenant(1);
    named.namespace = Some("n".repeat(2000));
    let units = Some(Units { pool: POOL.into(), ids: vec![A.into()] });
    let prepare = PrepareRequest { units, tenant: Some(named), saved_nodes: Vec::new() };
    let refusals = [
        node.call(async |agent| agent.list_holders(query).await).unwrap_err(),
        node.call(async |agent| agent.prepare(prepare).await).unwrap_err(),
        node.prepare(1, &[A; 5000]).unwrap_err(),
    ];
    assert_eq!(refusals.map(|refusal| refusal.code()), [Code::ResourceExhausted; 3]);
    assert_eq!(node.holders(), []);
}

#[test]
fn malformed_requests_are_refused_and_lease_nothing() {
    let node = serving();
    for ids in [&[][..], &["../../etc"], &[B], &[A, B]] {
        assert!(node.prepare(1, ids).is_err(), "{ids:?}");
    }
    assert!(node.call(async |agent| agent.prepare(PrepareRequest::default()).await).is_err());
    assert_eq!(node.lessee(B), None);
    node.prepare(2, &[A]).unwrap();
}

#[test]
fn connections_past_the_limit_are_closed_and_those_before_go_on_working() {
    let node = serving();
    let served = node.call(async |agent| {
        agent.get_status(Empty {}).await?;
        let idle: Vec<_> = (0..256).map(|_| UnixStream::connect(node.socket()).unwrap()).collect();
        let mut extra = UnixStream::connect(node.socket()).unwrap();
        extra.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        assert_eq!(extra.read(&mut [0]).unwrap(), 0);
        let status = agent.get_status(Empty {}).await;
        drop(idle);
        status
    });
    assert_eq!(served.unwrap().pools[0].free, 1);
    wait_until("room for a new connection", || node.prepare(1, &[A]).is_ok());
}

#[test]
fn a_client_that_never_reads_blocks_no_one() {
    let units: Vec<_> = (1..=50).map(|bus| format!("0000:{bus:02x}:00.0")).collect();
    let devices = units.iter().map(|address| Device::accelerator(address).preset(VFIO));
    let node = Node::new(devices, &(accelerators() + "reset = \"never\"")).with_agent();
    let watched = node.call(async |agent| {
        let mut streams = Vec::new();
        for _ in 0..8 {
            let offer = agent.watch_offer(OfferRequest { passive: true, ..OfferRequest::default() }).await?;
            streams.push((offer, agent.watch_events(Empty {}).await?));
        }
        // Its thread stands still here, so not even its socket is read, while megabytes are due.
        std::thread::scope(|scope| {
            drop(scope.spawn(|| (0..30).for_each(|pod| node.prepare(pod, &units).unwrap())))
        });
        Ok(Response::new(()))
    });
    watched.unwrap();
    assert_eq!(node.lessee(A), Some(uid(29)));
}

#[test]
fn the_fake_agent_does_not_start_without_a_fake_kernel() {
    let node = Node::new([], "");
    let output = node.agent_command().env_remove(pcie_fake::ROOT_VARIABLE).output().unwrap();
    assert!(!output.status.success() && !node.socket().exists());
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &[pcie_fake::ROOT_VARIABLE]);
}
