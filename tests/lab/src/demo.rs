//! A tour of the product: from a config to a pod that does DMA, and back.

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::machine::{CARDS, NIC_NAMES, UPLINK};
use crate::pod;
use crate::product::CONFIG;

pub(crate) fn show(lab: &Lab) -> Result<()> {
    lab.spoil()?;
    lab.new_guest()?;
    lab.sh("dpkg --install /lab/deb/demo/*.deb; systemctl enable --now pcie-agent pcie-shim")?;
    lab.start_kubelet()?;
    let (nic, card) = (NIC_NAMES[0], CARDS[0]);
    let config = format!(
        "[[sriov]]\nmatch = {{ interface = \"{nic}\" }}\nvfs = 4\nvf = {{ mac = \"stable\", vlan = 100 }}\n\n\
         [[pool]]\nname = \"example.com/dpdk\"\nmatch = {{ parent = \"{nic}\" }}\n\n\
         [[pool]]\nname = \"example.com/gpu\"\nmatch = {{ address = \"{card}\" }}\n"
    );
    lab.write(CONFIG, &config)?;
    println!("\n$ cat {CONFIG}\n{config}");
    agentctl(lab, 0, "plan")?;
    agentctl(lab, 0, "apply")?;

    println!("Starting an unprivileged pod that asks for one example.com/gpu and one example.com/dpdk.");
    let manifest = pod::manifest("demo", &[("example.com/gpu", 1), ("example.com/dpdk", 1)]);
    let running = lab.submit(&manifest)?.running()?;
    ensure!(running.report.dma == [card], "the pod did no DMA: {:?}", running.report);
    println!("It opened {}, and copied memory through {card} by DMA.\n", running.report.opened.join(" and "));
    agentctl(lab, 0, "status")?;
    agentctl(lab, 0, "who")?;
    agentctl(lab, 0, &format!("show {card}"))?;

    println!("The node's own NIC is refused.\n");
    agentctl(lab, 3, &format!("bind {UPLINK}"))?;

    println!("Deleting the pod.\n");
    running.pod.delete()?;
    lab.await_state(card, "free")?;
    agentctl(lab, 0, "history")?;
    agentctl(lab, 0, "give-back")
}

fn agentctl(lab: &Lab, code: i32, arguments: &str) -> Result<()> {
    // One stream, so that progress comes before the result as it does on a terminal.
    println!("$ agentctl {arguments}\n{}", lab.ctl_exits(code, &format!("{arguments} 2>&1"))?);
    Ok(())
}
