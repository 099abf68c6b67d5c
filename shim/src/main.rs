fn main() -> std::process::ExitCode {
    pcie_shim::run()
}
