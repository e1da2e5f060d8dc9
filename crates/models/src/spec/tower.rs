//! Which vision tower an architecture has.

use blockdraft_formats::Fields;

/// What is particular to an architecture's vision tower.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tower {
    /// The tokens for an image's start, each of its patches, and its end.
    pub(crate) markers: [&'static str; 3],
    /// The `projector_type` of its mmproj files.
    pub(crate) projector: &'static str,
    pub(crate) kind: TowerKind,
}

/// What a tower computes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TowerKind {
    /// Most layers attend within square windows.
    Windowed {
        /// Whether a file that does not say reads its position table row by row.
        reads_by_rows: fn(&Fields<'_>) -> bool,
    },
    /// Every layer attends to the whole image, and the text model turns RoPE by an image's rows and columns.
    Global,
}
