//! Compiles the gRPC schema of the `federated` feature. `protox` stands in for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "federated")]
    {
        const FOLDER: &str = "src/protocol/grpc";
        const FILES: [&str; 2] = ["federated.proto", "membership.proto"];
        for file in FILES {
            println!("cargo::rerun-if-changed={FOLDER}/{file}");
        }
        tonic_prost_build::configure()
            .build_transport(false)
            .bytes(".")
            .compile_fds(protox::compile(FILES, [FOLDER])?)?;
    }
    Ok(())
}
