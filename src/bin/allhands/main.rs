//! The `allhands` command. Its code is in the library, so that the Python package can ship it too.

fn main() -> std::process::ExitCode {
    allhands::cli::run(std::env::args_os(), None).into()
}
