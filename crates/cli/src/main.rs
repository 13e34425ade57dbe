//! The `apportion` command.

fn main() -> std::process::ExitCode {
    apportion::main(&[])
}
