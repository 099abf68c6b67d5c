fn main() -> std::process::ExitCode {
    pcie_agent::run(pcie_vfio::Linux::host(), |_| {})
}
