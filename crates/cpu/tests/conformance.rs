//! The conformance suite, on every instruction set that this CPU has.

use blockdraft_cpu::{Cpu, Isa};

#[test]
fn every_instruction_set_conforms() {
    for (isa, threads) in Isa::available().zip([2, 3, 2]) {
        let mut cpu = Cpu::new(isa, threads).unwrap();
        for (name, check) in blockdraft_conformance::checks() {
            println!("{isa}: {name}");
            check(&mut cpu);
        }
    }
}
