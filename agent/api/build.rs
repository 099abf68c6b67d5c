fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .btree_map(".")
        .boxed("Unit.attributes")
        .message_attribute(".", "#[derive(serde::Serialize)]")
        .compile_fds(protox::compile(["agent.proto"], ["proto"])?)?;
    Ok(())
}
