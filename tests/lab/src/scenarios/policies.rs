//! Policies that are wrong or overreach, and nodes that do, against the real API server.

use anyhow::{Context, Result};
use pcie_fake::Device;
use serde_json::{Value, json};

use super::rules::{GPU, pool};
use crate::expect::{equal, list, mentions};
use crate::lab::Lab;
use crate::simulated::{LABEL, SimulatedNode, TAKES_POLICIES, policy};
use crate::wait;

const CARDS: [&str; 3] = ["0000:02:00.0", "0000:04:00.0", "0000:06:00.0"];
const FILE: &str = "etc/pcie-agent/conf.d/cluster.toml";

fn node(lab: &Lab, name: &str, config: &str) -> Result<SimulatedNode> {
    let mut node = lab.simulate(name, CARDS.map(Device::accelerator).into(), config)?;
    lab.register(std::slice::from_ref(&node))?;
    node.start("pcie-cluster")?;
    wait::until(|| equal(list(&lab.pcie_node(name)?["devices"]).len(), CARDS.len()))
        .with_context(|| node.log())?;
    Ok(node)
}

fn spec(name: &str, card: &str) -> Value {
    json!({ "nodeSelector": { "matchLabels": { LABEL: "yes" } }, "pool": [{ "name": name, "match": { "address": card } }] })
}

fn with(mut spec: Value, pointer: &str, key: &str, value: Value) -> Result<Value> {
    spec.pointer_mut(pointer).context("no such table")?[key] = value;
    Ok(spec)
}

fn await_drivers(node: &SimulatedNode, expected: [&str; 3]) -> Result<()> {
    wait::until(|| {
        equal(
            CARDS.map(|card| node.kernel.setup(card).driver.map(|it| it.to_string())),
            expected.map(|it| Some(it.to_owned())),
        )
    })
    .with_context(|| node.log())
}

pub(super) fn fleet_a_bad_policy_changes_nothing_and_holds_up_no_other(lab: &Lab) -> Result<()> {
    let own = node(lab, "own", &(pool(GPU, &CARDS[..1]) + TAKES_POLICIES))?;
    let closed = node(lab, "closed", "")?;
    lab.apply_policy("good", &spec("example.com/good", CARDS[1]))?;
    equal(&lab.await_policy("own", "good")?["generation"], 1)?;
    mentions(&lab.await_policy("closed", "good")?["error"], &["policies = true"])?;
    await_drivers(&own, ["vfio-pci", "vfio-pci", "accel"])?;

    let before = (own.kernel.writes(), own.kernel.read(FILE));
    let third = || spec("example.com/good", CARDS[2]);
    for (bad, why) in [
        (spec("example.com/good", CARDS[0]), "more than one rule wants"),
        (spec(GPU, CARDS[2]), "already defined"),
        (with(third(), "/pool/0", "reset", json!("nevr"))?, "did you mean `never`"),
        (with(third(), "/pool/0", "release", json!("scrub"))?, "no hook"),
        (with(third(), "/pool/0/match", "slot", json!([null]))?, "is empty"),
    ] {
        lab.apply_policy("good", &bad)?;
        let status = lab.await_policy("own", "good")?;
        mentions(&status["error"], &[why])?;
        equal(&status["generation"], 1)?;
    }
    equal((own.kernel.writes(), own.kernel.read(FILE)), before)?;
    wait::until(|| mentions(&lab.kubectl(&["describe", "node", "own"])?, &["PolicyRefused", "is empty"]))?;
    mentions(&lab.kubectl(&["pcie", "status"])?, &["refused", "is empty", "in force"])?;

    for (name, pointer, key, why) in [
        ("blank", "/pool/0/match", "slot", "slot is empty"),
        ("all", "/nodeSelector/matchLabels", "role", "has no value"),
    ] {
        let spec = with(spec("example.com/blank", CARDS[2]), pointer, key, Value::Null)?;
        mentions(&format!("{:?}", lab.apply_policy(name, &spec)), &["has no value"])?;
        lab.create(&policy(name, &spec))?;
        mentions(&lab.await_policy("own", name)?["error"], &[why])?;
    }

    lab.apply_policy("other", &spec("example.com/other", CARDS[2]))?;
    await_drivers(&own, ["vfio-pci"; 3])?;
    lab.kubectl(&["delete", "pciepolicies", "--all"])?;
    await_drivers(&own, ["vfio-pci", "accel", "accel"])?;
    equal((own.kernel.read(FILE), closed.kernel.writes().len()), (None, 0))
}

pub(super) fn fleet_policies_that_cannot_be_read_stay_in_force(lab: &Lab) -> Result<()> {
    let mut node = node(lab, "cut-off", TAKES_POLICIES)?;
    lab.apply_policy("good", &spec(GPU, CARDS[0]))?;
    await_drivers(&node, ["vfio-pci", "accel", "accel"])?;
    let (before, certificate) =
        (node.kernel.read(FILE), node.kernel.read("client.pem").context("no certificate")?);

    // Nothing shows that a node has decided to do nothing, so it gets longer than its pause between two looks.
    let outage = |node: &mut SimulatedNode, why: &str| {
        node.start("pcie-cluster")?;
        wait::until(|| mentions(&node.log(), &[&format!("cannot watch pciepolicies: {why}")]))?;
        std::thread::sleep(std::time::Duration::from_secs(4));
        equal(&node.kernel.read(FILE), &before)
    };
    let no_policies = json!([{ "op": "remove", "path": "/rules/0" }]).to_string();
    lab.kubectl(&["patch", "clusterrole", "pcie-agent:node", "--type=json", "--patch", &no_policies])?;
    let forbidden = outage(&mut node, "the API server answers 403").and_then(|()| {
        wait::until(|| mentions(&lab.kubectl(&["pcie", "status"])?, &["policies are stalled", "403"]))
    });
    lab.install_resources()?;
    forbidden?;
    wait::until(|| equal(&lab.pcie_node("cut-off")?["policiesStalled"], &Value::Null))?;
    node.kernel.write("client.pem", "");
    outage(&mut node, "cannot use the kubeconfig")?;

    // As when the kubelet has renewed it.
    lab.kubectl(&["delete", "pciepolicy/good", "pcienode/cut-off"])?;
    node.kernel.write("client.pem", &certificate);
    await_drivers(&node, ["accel"; 3])?;
    wait::until(|| equal(&lab.pcie_node("cut-off")?["ready"], true))?;

    node.stop("fake-agent");
    wait::until(|| {
        mentions(&lab.kubectl(&["describe", "node", "cut-off"])?, &["PCIeReady", "False", "NoAgent"])
    })
}

pub(super) fn fleet_a_policy_is_not_root_and_a_misspelt_key_is_rejected(lab: &Lab) -> Result<()> {
    let node = node(lab, "guarded", TAKES_POLICIES)?;
    let good = || spec(GPU, CARDS[0]);
    let overreaching = [
        (with(good(), "/pool/0", "force", json!([CARDS[0]]))?, "force"),
        (with(good(), "/pool/0", "noiommu", json!(true))?, "noiommu"),
        (with(good(), "", "dryrun", json!(true))?, "dryrun"),
        (with(good(), "/nodeSelector", "matchLabel", json!({}))?, "matchLabel"),
        (with(good(), "/pool/0/match", "seral", json!("1"))?, "seral"),
        (with(good(), "/pool/0", "exclude", json!([{ "parent": [{ "slto": "1" }] }]))?, "slto"),
    ];
    let malformed = [
        (with(good(), "/nodeSelector", "matchLabels", json!({}))?, "at least 1"),
        (with(good(), "/pool/0/match", "class", json!(194))?, "needs quotes"),
        (with(good(), "/pool/0", "prepare", json!("/bin/true"))?, "prepare"),
        (with(good(), "/pool/0", "release", json!(["hook", "argument"]))?, "release"),
    ];
    for (spec, why) in overreaching.iter().chain(&malformed) {
        mentions(
            &lab.apply_policy("bad", spec).err().with_context(|| format!("{spec} is taken"))?.root_cause(),
            &[why],
        )?;
    }

    // The node does not rely on that.
    lab.kubectl(&["delete", "validatingadmissionpolicybinding", "pcie-policy-keys"])?;
    let refused = overreaching.iter().try_for_each(|(spec, why)| {
        wait::until(|| lab.apply_policy("bad", spec))?;
        mentions(&lab.await_policy("guarded", "bad")?["error"], &[why])
    });
    lab.kubectl(&["delete", "pciepolicy", "bad"])?;
    lab.install_resources()?;
    refused?;

    let text = format!("x\"\nforce = [\"{}\"]\nprepare = [\"/bin/true\"]\n'''\n[[policy.bind]]\n#", CARDS[0]);
    lab.apply_policy("text", &with(good(), "/pool/0/match", "serial", json!(text))?)?;
    equal(&lab.await_policy("guarded", "text")?["generation"], 1)?;
    mentions(&node.agentctl(&["status"])?, &["no-match"])?;
    equal(node.kernel.writes().len(), 0)
}

pub(super) fn fleet_a_node_writes_only_its_own_objects(lab: &Lab) -> Result<()> {
    let (one, _other) = (node(lab, "one", "")?, node(lab, "other", "")?);
    let credentials = format!("--kubeconfig={}", one.kernel.path("kubeconfig").display());
    let attempt = |verb: &str, path: &str, object: &Value| {
        let arguments = [verb, &credentials, "--raw", &format!("/apis/{path}?dryRun=All"), "--filename=-"];
        lab.kubectl_with(&arguments, &object.to_string())
            .map_or_else(|error| error.to_string(), |_| "allowed".into())
    };
    let nodes = "pcie-agent.io/v1alpha1/pcienodes";
    let status = |name: &str| {
        let path = format!("{nodes}/{name}/status");
        anyhow::Ok(attempt("replace", &path, &lab.get(&format!("/apis/{nodes}/{name}"))?))
    };
    wait::until(|| equal(status("one")?, "allowed"))?;
    wait::until(|| mentions(&status("other")?, &["only the PcieNode of its own name"]))?;
    let object = |kind, name| json!({ "apiVersion": "pcie-agent.io/v1alpha1", "kind": kind, "metadata": { "name": name }, "spec": {} });
    mentions(
        &attempt("create", nodes, &object("PcieNode", "third")),
        &["only the PcieNode of its own name"],
    )?;
    mentions(&attempt("delete", &format!("{nodes}/other"), &json!({})), &["Forbidden"])?;
    mentions(
        &attempt("create", "pcie-agent.io/v1alpha1/pciepolicies", &object("PciePolicy", "own")),
        &["Forbidden"],
    )?;

    let slice = |name: &str, node: &str, pool: &str| {
        let pool = json!({ "name": pool, "generation": 1, "resourceSliceCount": 1 });
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": { "name": format!("{name}-pcie-agent.io-0") },
            "spec": { "driver": "pcie-agent.io", "nodeName": node, "pool": pool },
        });
        attempt("create", "resource.k8s.io/v1/resourceslices", &slice)
    };
    equal(slice("one", "one", "one"), "allowed")?;
    mentions(&slice("one", "other", "one"), &["Forbidden"])?;
    mentions(&slice("one", "one", "other"), &["only the pool of its own name"])?;
    mentions(&slice("other", "one", "one"), &["another node's slice"])?;
    mentions(&format!("{:?}", lab.kubectl(&["get", &credentials, "resourceclaims", "-A"])), &["Forbidden"])
}

pub(super) fn fleet_takes_the_policies_that_import_prints(lab: &Lab) -> Result<()> {
    let mut node =
        lab.simulate("imported", vec![Device::nic(CARDS[0], "ens1f0").with_sriov(8)], TAKES_POLICIES)?;
    node.start("pcie-cluster")?;
    wait::until(|| mentions(&node.log(), &["the cluster has no node \"imported\"", "--node"]))?;
    lab.register(std::slice::from_ref(&node))?;
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/import/sriov-policy.yaml");
    let policies =
        node.agentctl(&["import", "sriov-policy", file, "--prefix=openshift.io", "--as-policy"])?;
    lab.kubectl_with(&["apply", "--filename=-"], &policies)?;
    lab.kubectl(&["label", "node", "imported", "feature.node.kubernetes.io/network-sriov.capable=true"])?;
    wait::until(|| {
        let status = lab.pcie_node("imported")?;
        let pools = list(&status["pools"]).iter().map(|pool| format!("{} {}", pool["name"], pool["total"]));
        equal(Vec::from_iter(pools), [r#""openshift.io/dpdk" 4"#, r#""openshift.io/netdev" 4"#])
    })?;
    let listed = lab.kubectl(&["pcie", "list", "--node=imported", "--pool=openshift.io/dpdk"])?;
    equal((listed.lines().count(), listed.matches("82576 Virtual Function").count()), (5, 4))
}
