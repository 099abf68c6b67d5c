fn main() -> std::process::ExitCode {
    pcie_dra::run()
}
