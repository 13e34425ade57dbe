//! The `apportion` command.

/// Long listings take little more than half the time with it, and so does a large cluster's engine.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    apportion::main(&[])
}
