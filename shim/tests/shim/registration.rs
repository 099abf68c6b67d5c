use crate::stand_in::kubelet::health;
use crate::stand_in::process::until;
use crate::*;

const HEALTHY: &[(&str, bool)] = &[(A, true), (B, true)];

#[tokio::test]
async fn every_pool_registers_even_an_empty_one_and_only_known_numa_nodes_are_sent() {
    let host = Host::new();
    let kubelet = host.kubelet(vec![]);
    let mut pools = vec![pool(POOL, &[(B, true), (A, true)]), pool("example.com/none", &[])];
    pools[0].units[0].numa_node = Some(0);
    let _agent = host.agent(pools);
    kubelet.lists("example.com/none", &[]).await;
    kubelet.lists(POOL, HEALTHY).await;
    let list = kubelet.memory().plugins[POOL].lists[0].clone();
    assert_eq!(list[0].topology, None);
    assert_eq!(list[1].topology.as_ref().unwrap().nodes[0].id, 0);
}

#[tokio::test]
async fn p1_it_registers_again_after_a_cancelled_stream_and_a_deleted_socket() {
    let host = Host::new();
    let (_agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![]));
    let again = async |count| {
        until("it registered again", || (kubelet.memory().registrations == count).then_some(())).await;
        kubelet.lists(POOL, HEALTHY).await;
    };
    again(1).await;
    kubelet.memory().plugins[POOL].stream.abort();
    again(2).await;
    std::fs::remove_file(&kubelet.memory().plugins[POOL].socket).unwrap();
    again(3).await;
}

#[tokio::test]
async fn p1_it_follows_a_replaced_kubelet_socket_and_a_folder_made_anew() {
    let host = Host::new();
    let (agent, first) = (host.agent(both_healthy()), host.kubelet(vec![]));
    first.lists(POOL, HEALTHY).await;
    let second = host.kubelet(vec![]);
    second.lists(POOL, HEALTHY).await;

    drop((first, second));
    // A report from before the first registration says "not registered" too, and gives no reason.
    agent
        .report("it says why it is not registered", |report| {
            report.pools.iter().any(|pool| !pool.registered && pool.problem.is_some())
        })
        .await;
    std::fs::rename(host.path("kubelet"), host.path("old")).unwrap();
    host.kubelet(vec![]).lists(POOL, HEALTHY).await;
}

#[tokio::test]
async fn p1_an_agent_restart_is_not_seen_by_the_kubelet() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![]));
    kubelet.lists(POOL, HEALTHY).await;
    drop(agent);
    let agent = host.agent(both_healthy());
    agent.report("the new agent got a report", |report| report.complete).await;
    agent.offer(vec![pool(POOL, &[(A, true), (B, false)])]);
    kubelet.lists(POOL, &[(A, true), (B, false)]).await;
    let memory = kubelet.memory();
    assert_eq!((memory.registrations, memory.plugins[POOL].lists.len()), (1, 2));
}

#[tokio::test]
async fn without_the_agent_for_long_free_units_turn_unhealthy() {
    // This shim runs on the test's own clock, so that the wait can be skipped.
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let kubelet = Kubelet::start(root, vec![held("web", A)]);
    tokio::spawn(pcie_shim::serve(pcie_shim::Paths::new(root.join("agent.sock"), root, root.join("pods"))));
    let agent = Agent::start(&root.join("agent.sock"), both_healthy());
    kubelet.lists(POOL, HEALTHY).await;
    drop(agent);
    tokio::time::pause();
    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    tokio::time::resume();
    kubelet.lists(POOL, &[(A, true), (B, false)]).await;
    let _agent = Agent::start(&root.join("agent.sock"), both_healthy());
    kubelet.lists(POOL, HEALTHY).await;
}

#[tokio::test]
async fn a_pool_that_leaves_the_offer_is_deregistered() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![]));
    kubelet.lists(POOL, HEALTHY).await;
    agent.offer(vec![]);
    until("the stream ended", || kubelet.memory().plugins[POOL].stream.is_finished().then_some(())).await;
    assert!(!kubelet.memory().plugins[POOL].socket.exists());
    agent
        .report("no pool is reported, completely", |report| report.pools.is_empty() && report.complete)
        .await;
}

#[tokio::test]
async fn a_held_cordoned_unit_is_healthy_until_its_pod_is_admitted_again() {
    let host = Host::new();
    let agent = host.agent(vec![pool(POOL, &[(A, false), (B, false)])]);
    let kubelet = host.kubelet(vec![Allocation { unadmitted: true, ..held("web", A) }]);
    let report = agent.report("the free unit is withheld", |report| !report.withheld.is_empty()).await;
    assert_eq!(report.withheld, [B]);
    assert!(kubelet.memory().plugins[POOL].lists.iter().all(|list| health(list) == [(A, true), (B, false)]));

    kubelet.memory().allocations[0].unadmitted = false;
    kubelet.lists(POOL, &[(A, false), (B, false)]).await;
    agent.report("both are withheld", |report| report.withheld == [A, B]).await;
}

#[tokio::test]
async fn a_pool_is_withheld_while_a_pod_holds_one_of_its_old_plugins_ids() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![held("vm", "42")]));
    kubelet.lists(POOL, &[(A, false), (B, false), ("42", false)]).await;
    let report =
        agent.report("it is registered", |report| report.pools.iter().any(|pool| pool.registered)).await;
    assert!(report.pools[0].problem().contains(r#"pod "uid-vm" holds "42""#));

    kubelet.memory().allocations[0].ended = true;
    agent.want_reports();
    kubelet.lists(POOL, HEALTHY).await;
}
