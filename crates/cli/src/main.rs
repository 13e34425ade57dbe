//! The `apportion` command.

#[global_allocator]
static ALLOCATOR: apportion::Allocator = apportion::Allocator;

fn main() -> std::process::ExitCode {
    apportion::main(&[])
}
