//! A backend from outside: the 13 required methods, each of which hands its work to the reference.
//! Put your device behind them one at a time, and keep the suite passing.

use blockdraft_backend::{Backend, KvShape, Layout, Mask, MatrixSource, Move, Reference, Result};

struct Own(Reference);

type Matrix = <Reference as Backend>::Matrix;
type Buffer = <Reference as Backend>::Buffer;
type Kv = <Reference as Backend>::Kv;

impl Backend for Own {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type Kv = Kv;
    type State = ();
    type Batch = Layout;

    fn matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        self.0.matrix(source)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        self.0.vector(values)
    }

    fn read_vector(&mut self, vector: &Vec<f32>) -> Result<Vec<f32>> {
        self.0.read_vector(vector)
    }

    fn kv(&mut self, shape: KvShape) -> Result<Kv> {
        self.0.kv(shape)
    }

    fn write(&mut self, out: &mut Buffer, values: &[f32], columns: usize) -> Result<()> {
        self.0.write(out, values, columns)
    }

    fn read(&mut self, x: &Buffer) -> Result<Vec<f32>> {
        self.0.read(x)
    }

    fn shape_of(&self, x: &Buffer) -> [usize; 2] {
        self.0.shape_of(x)
    }

    fn prepare(&mut self, batch: &mut Layout, layout: &Layout, kv: &mut Kv) -> Result<()> {
        self.0.prepare(batch, layout, kv)
    }

    fn embed(
        &mut self,
        out: &mut Buffer,
        table: &Matrix,
        scale: f32,
        batch: &Layout,
    ) -> Result<()> {
        self.0.embed(out, table, scale, batch)
    }

    fn project(&mut self, x: &Buffer, outputs: &mut [(&Matrix, &mut Buffer)]) -> Result<()> {
        self.0.project(x, outputs)
    }

    fn store_kv(
        &mut self,
        kv: &mut Kv,
        layer: usize,
        keys_values: [&Buffer; 2],
        batch: &Layout,
    ) -> Result<()> {
        self.0.store_kv(kv, layer, keys_values, batch)
    }

    fn attend(
        &mut self,
        out: &mut Buffer,
        queries_gates: (&Buffer, Option<&Buffer>),
        kv: &Kv,
        layer: usize,
        mask: Mask,
        batch: &Layout,
    ) -> Result<()> {
        self.0.attend(out, queries_gates, kv, layer, mask, batch)
    }

    fn move_slots(&mut self, kv: &mut Kv, moves: &[Move]) -> Result<()> {
        self.0.move_slots(kv, moves)
    }
}

fn main() {
    blockdraft_conformance::run(&mut Own(Reference));
}

#[test]
fn the_required_methods_are_enough() {
    let checks = blockdraft_conformance::checks_for(&mut Own(Reference));
    // It refuses those of recurrent layers, of the cache on disk, and three of sparse attention and n-grams.
    assert_eq!(checks.len(), blockdraft_conformance::checks::<Own>().len() - 5);
    main();
}
