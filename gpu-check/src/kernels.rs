//! The speed of the kernels that read weights or the cache, each in a graph of its own launches.

use std::time::Instant;

use anyhow::Result;
use blockdraft_backend::{Backend, KvFormat, KvShape, Layout, Mask, Norm, Paged};
use blockdraft_cuda::Cuda;
use blockdraft_quant::Format;
use blockdraft_testkit::{RealModel, Repeated, random_floats};
use blockdraft_verify::Tree;

use crate::Setting;

type Buffer = <Cuda as Backend>::Buffer;

fn random_rows(cuda: &mut Cuda, rows: usize, columns: usize) -> Result<Buffer> {
    let mut buffer = Buffer::default();
    cuda.write(&mut buffer, &random_floats(1, rows * columns), columns)?;
    Ok(buffer)
}

/// A cell for `count` launches that `queue` makes, each of which must read `bytes`.
fn cell(
    cuda: &mut Cuda,
    setting: &Setting,
    (count, bytes): (usize, usize),
    mut queue: impl FnMut(&mut Cuda, usize) -> Result<()>,
) -> Result<String> {
    // Going round several times makes the cost of starting a graph negligible.
    let rounds = setting.repeats.min(4);
    let seconds = setting.median(|| {
        cuda.finish()?;
        (0..rounds * count).try_for_each(|i| queue(cuda, i % count))?;
        let started = Instant::now();
        cuda.finish()?;
        Ok(started.elapsed().as_secs_f64() / (rounds * count) as f64)
    })?;
    Ok(format!("{:.1} ({:.0}%)", 1e6 * seconds, setting.percent_of_bandwidth(bytes, seconds)))
}

fn matmul(
    cuda: &mut Cuda,
    setting: &Setting,
    format: Format,
    [outputs, inputs]: [usize; 2],
) -> Result<()> {
    let source = Repeated::new(2, format, [outputs, inputs]);
    let bytes = format.packed_bytes_for(outputs * inputs);
    let copies = (0..(setting.beyond_cache / 2).div_ceil(bytes)).map(|_| Ok(cuda.matrix(&source)?));
    let (copies, norm) =
        (copies.collect::<Result<Vec<_>>>()?, Norm::new(cuda.vector(&vec![1.0; inputs])?, 1e-6));
    let [mut x, mut y] = Default::default();
    setting.print_row(&format!("{format}, {outputs} × {inputs}"), |rows| {
        // As in a model, the norm leaves the inputs rounded.
        let raw = random_rows(cuda, rows, inputs)?;
        cuda.rms_norm(&mut x, &raw, &norm)?;
        cell(cuda, setting, (copies.len(), bytes), |cuda, i| {
            Ok(cuda.project(&x, &mut [(&copies[i], &mut y)])?)
        })
    })
}

fn attention(
    cuda: &mut Cuda,
    setting: &Setting,
    [heads, kv_heads, d]: [usize; 3],
    format: KvFormat,
) -> Result<()> {
    let (layers, depth) = (8, setting.beyond_cache >> 14);
    let shape = KvShape::new(layers, kv_heads, d, format);
    let (mut cache, mut batch, mut out) =
        (Paged::new(cuda, shape)?, Default::default(), Buffer::default());
    let store =
        |cuda: &mut Cuda, cache: &mut Paged<Cuda>, batch: &mut _, x: &Buffer, rows| -> Result<()> {
            let mut layout = Layout::new();
            cache.place(&mut layout, 0, Tree::chain(&vec![0; rows]));
            cuda.prepare(batch, &layout, &mut cache.storage)?;
            Ok((0..layers)
                .try_for_each(|layer| cuda.store_kv(&mut cache.storage, layer, [x, x], batch))?)
        };
    let piece = depth.min(512);
    let context = random_rows(cuda, piece, kv_heads * d)?;
    for _ in 0..depth / piece {
        store(cuda, &mut cache, &mut batch, &context, piece)?;
        cache.commit(cuda, 0, &Vec::from_iter(0..piece))?;
    }
    setting.print_row(
        &format!("attention, {heads}/{kv_heads} × {d}, {depth} tokens of {format}"),
        |rows| {
            let (x, queries) =
                (random_rows(cuda, rows, kv_heads * d)?, random_rows(cuda, rows, heads * d)?);
            store(cuda, &mut cache, &mut batch, &x, rows)?;
            cell(cuda, setting, (layers, depth * shape.slot_bytes() / layers), |cuda, layer| {
                Ok(cuda.attend(
                    &mut out,
                    (&queries, None),
                    &cache.storage,
                    layer,
                    Mask::TREE,
                    &batch,
                )?)
            })
        },
    )
}

pub(crate) fn time_matmul(cuda: &mut Cuda, setting: &Setting) -> Result<()> {
    setting.print_header("µs (share of bandwidth), by rows");
    let sizes = setting.sizes(RealModel::Qwen);
    for &format in Format::ALL {
        matmul(cuda, setting, format, [2 * sizes.mlp, sizes.hidden])?;
    }
    for format in [Format::Q4_K, Format::Q6_K] {
        for inputs in [sizes.mlp, sizes.heads[0] * sizes.heads[2]] {
            matmul(cuda, setting, format, [sizes.hidden, inputs])?;
        }
    }
    Ok(())
}

pub(crate) fn time_attention(cuda: &mut Cuda, setting: &Setting) -> Result<()> {
    setting.print_header("µs (share of bandwidth), by rows");
    let dense = RealModel::ALL.into_iter().filter(|&model| model != RealModel::Qwen4Mixture);
    for heads in dense.map(|model| setting.sizes(model).heads) {
        for &format in KvFormat::ALL.iter().filter(|&&format| format != KvFormat::F32) {
            attention(cuda, setting, heads, format)?;
        }
    }
    Ok(())
}
