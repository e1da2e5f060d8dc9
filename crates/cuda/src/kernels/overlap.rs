//! One text of PTX serves every card. `cargo xtask ptx` shares this file, to assemble both forms.

/// Turns PTX for Ampere into PTX for Hopper and Blackwell, whose kernels overlap their neighbours.
pub(crate) fn enable(ptx: &str) -> String {
    ptx.replacen(".target sm_80", ".target sm_90", 1).replace("//sm_90 ", "")
}
