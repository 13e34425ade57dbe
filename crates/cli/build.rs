//! Links the program so that it starts quickly, since scripts run its commands in loops.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|it| it == "gnu") {
        // Relocating its 50,000 addresses at each start would be a third of what a submission takes.
        println!("cargo::rustc-link-arg-bins=-no-pie");
        // One library fewer to load.
        println!("cargo::rustc-link-arg-bins=-Wl,--whole-archive,-lgcc_eh,--no-whole-archive");
    }
}
