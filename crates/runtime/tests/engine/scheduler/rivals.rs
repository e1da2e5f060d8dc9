//! Two drafters at once.

use blockdraft_runtime::{Checkpoint, Device, Engine};
use blockdraft_testkit::fixture;

use super::{Desk, mixed_requests, plain, request, text, trees};

fn engine(drafter: &str, rival: Option<&str>) -> Engine {
    let open = |name| Checkpoint::open(fixture(name)).unwrap();
    let (target, drafter, rival) = (open("qwen35"), open(drafter), rival.map(open));
    let builder = Engine::builder(&target).device(Device::Cpu).threads(1).context(600);
    let builder = builder.parallel(3).checkpoints(4).drafter(&drafter);
    rival.iter().fold(builder, |builder, rival| builder.rival(Some(rival))).build().unwrap()
}

#[test]
fn rivals_change_no_token_in_a_batch_or_after_a_hit() {
    let requests = mixed_requests(1, 9);
    let expected =
        Vec::from_iter(requests.iter().map(|own| plain(("qwen35", "qwen35"), own).tokens));
    for (drafter, rival) in [("drafters/dflash2", "drafters/mtp"), ("drafters/mtp", "qwen35")] {
        let mut engine = engine(drafter, Some(rival));
        let mut desk = Desk::new(&mut engine);
        for round in ["cold", "warm"] {
            let clients = Vec::from_iter(requests.iter().map(|request| desk.submit(request)));
            desk.run_out();
            let found = clients.iter().map(|client| client.reply.take().unwrap().tokens);
            assert_eq!(Vec::from_iter(found), expected, "{drafter} and {rival}, {round}");
        }
    }
}

#[test]
fn each_reads_its_own_hidden_states_and_both_are_compared() {
    let mut fixed = request(&[&text(1, 40)], 12);
    fixed.width = Some(6);
    for (drafter, rival) in
        [("drafters/dflash2", "drafters/mtp"), ("drafters/mtp", "drafters/dflash2")]
    {
        let mut both = engine(drafter, Some(rival));
        let alone = engine(drafter, None).generate(&fixed).unwrap();
        assert_eq!(trees(&both.generate(&fixed).unwrap()), trees(&alone), "{drafter}");
        assert!(!both.planner().learned().to_string().contains("contest"));
        both.generate(&request(&[&text(2, 40)], 40)).unwrap();
        assert!(both.planner().learned().to_string().contains("contest-standing"));
    }
}
