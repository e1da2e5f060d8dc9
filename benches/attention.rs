//! One layer's attention after a long context, in each cache format.

use std::time::Duration;

use blockdraft_backend::{Backend, KvFormat, KvShape, Layout, Mask, Paged};
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_testkit::random_floats;
use blockdraft_verify::Tree;
use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};

const DEPTH: usize = 32_768;
const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const HEAD_DIM: usize = 128;

fn attention(criterion: &mut Criterion) {
    let mut cpu = Cpu::new(Isa::best(), Cpu::default_threads()).unwrap();
    let ([mut keys, mut queries, mut out], mut batch) = Default::default();
    for &format in KvFormat::ALL {
        let shape = KvShape::new(1, KV_HEADS, HEAD_DIM, format);
        let (mut cache, mut group) =
            (Paged::new(&mut cpu, shape).unwrap(), criterion.benchmark_group(format.name()));
        group.sampling_mode(SamplingMode::Flat);
        for rows in [DEPTH, 1, 8, 32] {
            let mut layout = Layout::new();
            cache.place(&mut layout, 0, Tree::chain(&vec![0; rows]));
            cpu.prepare(&mut batch, &layout, &mut cache.storage).unwrap();
            cpu.write(
                &mut keys,
                &random_floats(1, rows * KV_HEADS * HEAD_DIM),
                KV_HEADS * HEAD_DIM,
            )
            .unwrap();
            cpu.store_kv(&mut cache.storage, 0, [&keys, &keys], &batch).unwrap();
            if rows == DEPTH {
                cache.commit(&mut cpu, 0, &Vec::from_iter(0..DEPTH)).unwrap();
                continue;
            }
            cpu.write(&mut queries, &random_floats(2, rows * HEADS * HEAD_DIM), HEADS * HEAD_DIM)
                .unwrap();
            // An element is a multiply-add.
            let (elements, bytes) =
                ((2 * rows * HEADS * HEAD_DIM * DEPTH) as u64, (DEPTH * shape.slot_bytes()) as u64);
            group.throughput(Throughput::ElementsAndBytes { elements, bytes });
            group.bench_function(BenchmarkId::from_parameter(rows), |bencher| {
                bencher.iter(|| {
                    cpu.attend(&mut out, (&queries, None), &cache.storage, 0, Mask::TREE, &batch)
                        .unwrap()
                });
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    targets = attention
}
criterion_main!(benches);
