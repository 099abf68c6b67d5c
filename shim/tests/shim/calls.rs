use pcie_shim::kubelet::device_plugin::*;

use crate::stand_in::process::until;
use crate::*;

async fn allocate(kubelet: &Kubelet, id: &str) -> ContainerAllocateResponse {
    let container_requests = vec![ContainerAllocateRequest { devices_ids: vec![id.into()] }];
    let reply = kubelet.plugin(POOL).await.allocate(AllocateRequest { container_requests }).await.unwrap();
    reply.into_inner().container_responses.remove(0)
}

async fn pre_start(kubelet: &Kubelet, id: &str) -> Result<(), String> {
    let request = PreStartContainerRequest { devices_ids: vec![id.into()] };
    let reply = kubelet.plugin(POOL).await.pre_start_container(request).await;
    reply.map(drop).map_err(|status| status.message().to_owned())
}

fn prepared_for(agent: &Agent) -> Vec<String> {
    agent.memory().prepared.iter().map(|request| request.tenant.clone().unwrap().uid).collect()
}

#[tokio::test]
async fn allocate_is_the_agents_answer_or_else_the_last_offers() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![]));
    let mut expected = allocate(&kubelet, A).await;
    assert_eq!(expected.envs.remove("FROM").unwrap(), "agent");
    assert_eq!(expected.envs["PCIDEVICE_EXAMPLE_COM_VF"], A);
    assert_eq!(expected.cdi_devices[0].name, format!("{POOL}={A}"));

    agent.memory().refusal = Some("no");
    assert_eq!(allocate(&kubelet, A).await, expected);
    agent.memory().silent = true;
    assert_eq!(allocate(&kubelet, A).await, expected);
    agent.report("the agent is told", |report| report.allocating == [A]).await;
    drop(agent);
    assert_eq!(allocate(&kubelet, A).await, expected);
}

#[tokio::test]
async fn p2_pre_start_names_the_pod_and_the_saved_paths_from_the_checkpoint() {
    let host = Host::new();
    let mut paths = pool(POOL, &[(A, true)]);
    (paths.cdi_kind, paths.units[0].nodes) = (None, vec!["/dev/vfio/7".into(), "/dev/vfio/vfio".into()]);
    let (agent, kubelet) = (host.agent(vec![paths.clone()]), host.kubelet(vec![]));
    let reply = allocate(&kubelet, A).await;
    kubelet.record(Allocation { reply, ..held("web", A) });
    pre_start(&kubelet, A).await.unwrap();

    let request = agent.memory().prepared[0].clone();
    assert_eq!(request.saved_nodes, paths.units[0].nodes);
    let pod = &request.tenant.unwrap().pods[0];
    assert_eq!((&*pod.uid, &*pod.containers[0]), ("uid-web", "main"));

    agent.memory().refusal = Some("the prepare hook exited with 3");
    assert_eq!(pre_start(&kubelet, A).await.unwrap_err(), "the prepare hook exited with 3");
}

#[tokio::test]
async fn p1_pre_start_rides_out_an_agent_that_dies_in_the_call() {
    let host = Host::new();
    let (old, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![held("web", A)]));
    old.memory().silent = true;
    let restart = async {
        until("the agent was asked", || old.memory().prepared.pop()).await;
        drop(old);
        host.agent(both_healthy())
    };
    let (started, new) = tokio::join!(pre_start(&kubelet, A), restart);
    started.unwrap();
    assert_eq!(prepared_for(&new), ["uid-web"]);
}

#[tokio::test]
async fn p3_of_two_holders_pre_start_takes_the_one_that_a_rewrite_leaves() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![held("old", A), held("new", A)]));
    assert!(pre_start(&kubelet, A).await.unwrap_err().contains(r#"both pod "uid-old" and pod "uid-new""#));
    kubelet.memory().allocations[0].ended = true;
    pre_start(&kubelet, A).await.unwrap();
    assert_eq!(prepared_for(&agent), ["uid-new"]);
}

#[tokio::test]
async fn p3_a_checkpoint_older_than_the_allocation_does_not_pass_for_the_last_holder() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![held("old", A)]));
    agent
        .report("all is quiet", |report| report.complete && report.pools.iter().any(|it| it.registered))
        .await;
    kubelet.memory().disk_full = true;
    allocate(&kubelet, A).await;
    kubelet.memory().allocations = vec![held("new", A)];
    assert!(pre_start(&kubelet, A).await.unwrap_err().contains("has not written its checkpoint"));
    kubelet.memory().disk_full = false;
    pre_start(&kubelet, A).await.unwrap();
    assert_eq!(prepared_for(&agent), ["uid-new"]);
}

#[tokio::test]
async fn pre_start_refuses_units_that_no_pod_has() {
    let host = Host::new();
    let (agent, kubelet) = (host.agent(both_healthy()), host.kubelet(vec![held("web", A)]));
    assert!(pre_start(&kubelet, B).await.unwrap_err().contains("names no pod"));
    assert!(agent.memory().prepared.is_empty());
}
