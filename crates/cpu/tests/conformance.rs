//! The conformance suite, on every instruction set that this CPU has.

use blockdraft_cpu::{Cpu, Isa};

fn check_all(isa: Isa, threads: usize) {
    let mut cpu = Cpu::new(isa, threads).unwrap();
    let checks = blockdraft_conformance::checks_for(&mut cpu);
    assert_eq!(checks.len(), blockdraft_conformance::checks::<Cpu>().len());
    for (name, check) in checks {
        println!("{isa}: {name}");
        check(&mut cpu);
    }
}

#[test]
fn the_fastest_instruction_set_conforms() {
    check_all(Isa::best(), 3);
}

#[test]
fn slower_instruction_sets_conform() {
    Isa::available().filter(|&isa| isa != Isa::best()).for_each(|isa| check_all(isa, 2));
}
