//! What a new user does, from the README's own text and the files that the package installs.

use anyhow::{Context, Result};
use serde_json::Value;

use super::consumers::run_client;
use super::drives::write_and_await_erase;
use super::rules::{DISK, GPU, VF};
use crate::expect::{equal, list, mentions};
use crate::lab::Lab;
use crate::machine::{CARDS, NIC_NAMES};
use crate::pod::manifest;
use crate::wait;

const README: &str = include_str!("../../../../README.md");
const POD: &str = concat!("--filename=", env!("CARGO_MANIFEST_DIR"), "/../../examples/quickstart/pod.yaml");

pub(super) fn the_readme_does_its_three_jobs_and_a_capture_reads_as_the_node(lab: &Lab) -> Result<()> {
    let findings = lab.ctl("doctor")?;
    for check in ["kernel", "iommu", "interrupts", "modules", "sr-iov", "cdi", "kubelet", "rivals", "agent"] {
        let finding = list(&findings).iter().find(|finding| finding["check"] == check).context(check)?;
        equal(&finding["level"], "ok").with_context(|| finding.to_string())?;
    }
    mentions(&lab.ctl_exits(0, "list")?, &[NIC_NAMES[0], "82576"])?;

    let rules =
        String::from_iter(README.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()));
    let card = format!("address = {:?}", CARDS[0]);
    let rules = rules
        .replace("ens1f0", NIC_NAMES[0])
        .replace("id = \"10de:2330\"", &card)
        .replace("S64FNE0R801234", "DRIVE-B");
    lab.offer(&rules, &[(VF, 4), (GPU, 1), (DISK, 1)])?;
    mentions(&lab.ctl_exits(0, "check")?, &["ok: 6 units in 3 pools"])?;

    // The lab has no registry, so the example's command and limits go into a pod with the lab's image.
    let example: Value =
        serde_json::from_str(&lab.kubectl(&["create", "--dry-run=server", "--output=json", POD])?)?;
    let mut pod = manifest("vf-test", &[]);
    for key in ["command", "resources"] {
        pod["spec"]["containers"][0][key] = example["spec"]["containers"][0][key].clone();
    }
    let pod = lab.submit(&pod)?;
    pod.await_phase("Running")?;
    let holder = lab.ctl("who vf-test")?;
    let address = holder[0]["device_id"].as_str().context("nobody holds a VF")?;
    wait::until(|| mentions(&pod.log()?, &[address, "vfio"]))?;
    capture_reads_as_the_node(lab)?;

    // The guest has no huge pages and no display.
    let testpmd =
        quoted("dpdk-testpmd ")?.replace(" -a ", " --no-huge -m 64 --no-telemetry --iova-mode=va -a ");
    let testpmd =
        format!("RUNTIME_DIRECTORY=/tmp {testpmd} -- --total-num-mbufs=2048 --no-mlockall --no-numa");
    mentions(&run_client(lab, VF, &testpmd)?, &["Port 0: ", "start packet forwarding"])?;
    let qemu = format!(
        "printf 'info pci\\nquit\\n' | {} -S -m 32 -nodefaults -display none -monitor stdio",
        quoted("qemu-system")?
    );
    mentions(&run_client(lab, GPU, &qemu)?, &["PCI device 1234:11e8"])?;
    write_and_await_erase(lab, DISK)?;
    mentions(&lab.sh(&quoted("sudo agentctl history")?.replace("sudo ", ""))?, &["tenant", "erase"])?;

    let installed = "cd /usr/share; ls man/man1/agentctl-bind.1* man/man5/pcie-agent.toml.5* \
                     bash-completion/completions/agentctl pcie-agent/examples/monitoring/alerts.yaml";
    lab.sh(installed).map(drop)
}

/// The command in the README's text that begins like this.
fn quoted(start: &str) -> Result<&'static str> {
    README
        .split('`')
        .find(|part| part.starts_with(start))
        .with_context(|| format!("the README has no {start}"))
}

/// What the README has one run once the package is installed.
pub(super) fn first_commands() -> Result<String> {
    Ok(quoted("sh\nsudo systemctl enable")?.replacen("sh\n", "", 1).replace("sudo ", ""))
}

fn capture_reads_as_the_node(lab: &Lab) -> Result<()> {
    lab.defer("rm -r /run/node1*")?;
    lab.sh("cd /run; agentctl capture node1.tar.gz; tar -xf node1.tar.gz")?;
    lab.write("/run/node1.toml", "[[bind]]\nmatch = { class = [\"01\", \"02\", \"03\"] }\n")?;
    for command in ["list -o json", "plan /run/node1.toml"] {
        let read = |root| {
            lab.sh(&format!("agentctl --root {root} {command}")).map(|it| it.replace("/run/node1/", "/"))
        };
        let (captured, own) = (read("/run/node1")?, read("/")?);
        captured.lines().zip(own.lines()).try_for_each(|(captured, own)| equal(captured, own))?;
        equal(captured.len(), own.len())?;
    }
    let saved =
        lab.sh("cd /run/node1/capture; cat versions.txt doctor.txt journal.txt; grep -c DMAR kernel.txt")?;
    mentions(&saved, &["kubelet: Kubernetes v1.", "containerd has it on", "is leased to"])?;
    equal(lab.sh("grep -rl -e 'PRIVATE KEY' -e nokaslr /run/node1 || true")?, "")
}

pub(super) fn every_hook_in_the_docs_runs(lab: &Lab) -> Result<()> {
    let mut pages = vec![README.to_owned()];
    for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs"))? {
        pages.push(std::fs::read_to_string(page?.path())?);
    }
    let blocks =
        pages.iter().flat_map(|page| page.split("```toml\n").skip(1)).filter_map(|it| it.split("```").next());
    let examples =
        Vec::from_iter(blocks.filter(|block| block.contains("prepare =") || block.contains("release =")));
    equal(examples.len(), 1)?;

    let (script, log) = ("/usr/local/libexec/after-gpu", "/var/log/after-gpu");
    lab.defer(&format!("rm {script} {log}"))?;
    lab.write(script, &format!("#!/bin/sh\necho $PCIE_ADDRESSES >{log}\n"))?;
    lab.sh(&format!("chmod +x {script}"))?;
    lab.offer(&examples[0].replace("id = \"10de:2330\"", &format!("address = {:?}", CARDS[0])), &[(GPU, 1)])?;
    let pod = lab.run_pod("holder", GPU)?.pod;
    wait::until(|| {
        mentions(&lab.sh("journalctl -t gpu")?, &[&format!("{} goes to the pod {}", CARDS[0], pod.uid)])
    })?;
    lab.defer("rm -r /run/hooks*")?;
    let captured = lab
        .sh("cd /run; agentctl capture hooks.tar.gz >&2; tar -xOf hooks.tar.gz hooks/capture/journal.txt")?;
    mentions(&captured, &["`prepare` hook", "Started pcie-agent.service"])?;
    equal(captured.find("goes to the pod"), None)?;
    pod.delete()?;
    lab.await_state(CARDS[0], "free")?;
    mentions(&lab.sh(&format!("cat {log}"))?, &[CARDS[0]])
}
