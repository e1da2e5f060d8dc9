//! The sampler's distribution and rules, and the trees that share its noise.

use blockdraft_verify::{Lattice, Sampler, Sampling, top_k, walk};

fn sampling(change: impl FnOnce(&mut Sampling)) -> Sampling {
    let mut sampling = Sampling::default();
    change(&mut sampling);
    sampling
}

/// Fails at the 0.01% level, by the Wilson-Hilferty approximation.
fn assert_chi_square_fits(counts: &[u32], weights: &[f64], case: &str) {
    let scale = f64::from(counts.iter().sum::<u32>()) / weights.iter().sum::<f64>();
    let (mut statistic, mut freedom) = (0.0, -1.0);
    for (&count, weight) in counts.iter().zip(weights) {
        if *weight == 0.0 {
            assert_eq!(count, 0, "{case}: drew a filtered token");
        } else {
            statistic += (f64::from(count) - weight * scale).powi(2) / (weight * scale);
            freedom += 1.0;
        }
    }
    let spread: f64 = 2.0 / (9.0 * freedom);
    let limit = freedom * (1.0 - spread + 3.72 * spread.sqrt()).powi(3);
    assert!(statistic < limit, "{case}: chi-square {statistic:.1} is over {limit:.1}");
}

#[test]
fn draws_follow_the_filtered_softmax() {
    // Token t has rank 7t mod 80, and each rank is 0.05 lower than the last.
    let rank = |token: usize| token * 7 % 80;
    let logits: Vec<f32> = (0..80).map(|token| -0.05 * rank(token) as f32).collect();
    // The survivors follow from the geometric series.
    for (temperature, k, top_p, min_p, survivors) in [
        (1.0, 0, 1.0, 0.0, 80),
        (0.7, 0, 1.0, 0.0, 80),
        (1.0, 9, 1.0, 0.0, 9),
        (1.0, 0, 0.5, 0.0, 14),
        (1.0, 0, 1.0, 0.3, 25),
        (2.0, 40, 0.5, 0.1, 16),
    ] {
        let settings = sampling(|s| {
            (s.temperature, s.top_k, s.top_p, s.min_p) = (temperature, k, top_p, min_p)
        });
        let weight = |token: usize| {
            f64::from(logits[token] / temperature).exp() * f64::from(rank(token) < survivors)
        };
        let weights: Vec<f64> = (0..80).map(weight).collect();
        let (mut by_position, mut by_seed) = ([0; 80], [0; 80]);
        let mut sampler = Sampler::new(settings.clone(), &[]).unwrap();
        for seed in 0..40_000 {
            by_position[sampler.sample(&logits).unwrap() as usize] += 1;
            let mut seeded = settings.clone();
            seeded.seed = seed;
            by_seed[Sampler::new(seeded, &[]).unwrap().sample(&logits).unwrap() as usize] += 1;
        }
        assert_chi_square_fits(&by_position, &weights, &format!("over positions, {settings:?}"));
        assert_chi_square_fits(&by_seed, &weights, &format!("over seeds, {settings:?}"));
    }
}

#[test]
fn a_wrong_drafter_that_shares_the_noise_does_not_bias_pairs_of_tokens() {
    let target = [[0.0, 1.0, -1.0], [0.5, 0.0, 1.5], [2.0, 0.0, 0.3f32]];
    let mut lattice = Lattice::new();
    lattice.push(vec![0, 1, 2], vec![0.0, -1.0, 1.0]);
    let mut counts = [0; 9];
    for seed in 0..40_000 {
        let mut sampler =
            Sampler::new(sampling(|s| (s.temperature, s.seed) = (1.0, seed)), &[0]).unwrap();
        let mut tokens = vec![0];
        while tokens.len() < 3 {
            let tree = lattice.chain(tokens[tokens.len() - 1], 2, &sampler);
            let logits: Vec<f32> =
                tree.tokens().iter().flat_map(|&token| target[token as usize]).collect();
            tokens
                .extend(walk(&tree, &logits, &mut sampler).unwrap().iter().map(|step| step.token));
        }
        counts[(tokens[1] * 3 + tokens[2]) as usize] += 1;
    }
    let chance = |from: usize, to: usize| {
        f64::from(target[from][to].exp() / target[from].map(f32::exp).iter().sum::<f32>())
    };
    let weights: Vec<f64> =
        (0..9).map(|pair| chance(0, pair / 3) * chance(pair / 3, pair % 3)).collect();
    assert_chi_square_fits(&counts, &weights, "pairs");
}

#[test]
fn a_drafter_with_the_targets_logits_guesses_every_sample() {
    let logits = [0.1, 0.4, -0.3, 0.0];
    let mut lattice = Lattice::new();
    lattice.push(vec![0, 1, 2, 3], logits.to_vec());
    (0..4).for_each(|_| lattice.push(vec![0, 1, 2, 3], logits.repeat(4)));
    for seed in 0..200 {
        let mut sampler =
            Sampler::new(sampling(|s| (s.temperature, s.seed) = (0.8, seed)), &[3, 1]).unwrap();
        let tree = lattice.chain(1, 99, &sampler);
        assert_eq!(walk(&tree, &logits.repeat(6), &mut sampler).unwrap().len(), 6, "seed {seed}");
    }
}

#[test]
fn penalties_count_the_tokens_sampled_so_far() {
    let run = |settings: Sampling, prompt: &[u32]| {
        let mut sampler = Sampler::new(settings, prompt).unwrap();
        [(); 4].map(|()| sampler.sample(&[4.0, 3.0, 2.5]).unwrap())
    };
    assert_eq!(run(sampling(|s| s.presence_penalty = 2.0), &[0]), [0, 1, 2, 0]);
    assert_eq!(run(sampling(|s| s.frequency_penalty = 0.7), &[0]), [0, 0, 1, 0]);
    assert_eq!(run(sampling(|s| s.repetition_penalty = 2.0), &[0]), [1, 2, 0, 0]);
    assert_eq!(
        run(sampling(|s| s.logit_bias = vec![(0, f32::NEG_INFINITY), (2, 1.0)]), &[]),
        [2; 4]
    );
}

#[test]
fn extreme_settings_come_down_to_the_argmax() {
    let changes: [fn(&mut Sampling); 4] =
        [|s| s.top_p = 0.0, |s| s.min_p = 1.0, |s| s.top_k = 1, |s| s.temperature = 1e-40];
    for change in changes {
        let mut settings = sampling(|s| s.temperature = 5.0);
        change(&mut settings);
        let mut sampler = Sampler::new(settings, &[]).unwrap();
        assert!((0..100).all(|_| sampler.sample(&[1.0, 1.1, 0.9]).unwrap() == 1), "{sampler:?}");
    }
}

#[test]
fn bad_settings_and_logits_are_named() {
    let refusal = |settings: Sampling, logits: &[f32]| {
        Sampler::new(settings, &[])
            .and_then(|mut sampler| sampler.sample(logits))
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(sampling(|s| s.temperature = f32::NAN), &[0.0]).contains("temperature is NaN"));
    assert!(refusal(sampling(|s| s.top_p = 1.5), &[0.0]).contains("top-p is 1.5"));
    assert!(refusal(sampling(|s| s.logit_bias = vec![(7, 1.0)]), &[0.0]).contains("token 7"));
    assert!(refusal(Sampling::default(), &[1.0, f32::NAN]).contains("not finite"));
    assert!(refusal(Sampling::default(), &[f32::NEG_INFINITY]).contains("banned"));
}

#[test]
fn top_k_agrees_with_a_stable_sort() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..500 {
        let values: Vec<f32> = (0..rng.usize(..400)).map(|_| rng.i32(-20..20) as f32).collect();
        let mut sorted: Vec<(u32, f32)> = (0..).zip(values.iter().copied()).collect();
        sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
        let k = rng.usize(..40);
        sorted.truncate(k);
        assert_eq!(top_k(&values, k), sorted);
    }
}
