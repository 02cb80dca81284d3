//! Generates the gRPC service without a `.proto` file, so that no `protoc` is needed for it.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method =
        Method::builder().name("next").route_name("Next").codec_path("tonic_prost::ProstCodec");
    let method =
        method.input_type("crate::grpc::Number").output_type("crate::grpc::Number").build();
    Builder::new().compile(&[Service::builder()
        .name("Counter")
        .package("bench")
        .method(method)
        .build()]);
}
