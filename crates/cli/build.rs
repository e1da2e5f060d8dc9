//! Gives the main thread on Windows the 8 MiB of stack that it has elsewhere, and that limits on nesting assume.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let setting = |name| std::env::var(format!("CARGO_CFG_TARGET_{name}")).unwrap_or_default();
    if setting("OS") == "windows" {
        let flag = if setting("ENV") == "msvc" { "/STACK:" } else { "-Wl,--stack," };
        println!("cargo::rustc-link-arg-bins={flag}{}", 8 << 20);
    }
}
