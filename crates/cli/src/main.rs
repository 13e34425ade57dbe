//! The `apportion` command.

/// Mostly for its huge pages, which spare long listings and large clusters many page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    apportion::main(&[])
}
