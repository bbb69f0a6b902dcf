//! Prints the path of a `protoc`, which the `pulsar` crate needs to build.

fn main() -> Result<(), protoc_bin_vendored::Error> {
    protoc_bin_vendored::protoc_bin_path().map(|path| println!("{}", path.display()))
}
