//! What the rows of a pass are.

use std::ops::Range;

use blockdraft_kv::{BlockTable, PAGE_LEN};
use blockdraft_verify::Tree;

/// The rows of one pass: a tree of tokens for each of one or more sequences.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    segments: Vec<Segment>,
    picks: Vec<usize>,
}

impl AsRef<Layout> for Layout {
    fn as_ref(&self) -> &Layout {
        self
    }
}

/// One sequence's rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// The sequence's number.
    pub sequence: usize,
    /// Whether the tree is a chain that will be committed whole.
    pub is_kept: bool,
    /// The row of the tree's root. Node `i` is `i` rows later.
    pub first_row: usize,
    /// The tokens.
    pub tree: Tree,
    /// The positions before the root.
    pub committed: usize,
    /// The sequence's pages. Entry `committed + i` of them is node `i`'s.
    pub pages: Vec<u32>,
    /// The sequence's images, in order, if its model places their tokens in a grid.
    pub images: Vec<ImageSpan>,
    /// RoPE turns each node as the first of its run of this many positions.
    turned_in_runs: usize,
}

/// The tokens of an image, which follow each other row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSpan {
    /// The position of the first.
    pub start: usize,
    /// Its height in tokens: at least 1.
    pub rows: usize,
    /// Its width in tokens: at least 1.
    pub columns: usize,
}

impl Segment {
    /// The rows.
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.tree.width()
    }

    /// A node's position in its sequence.
    pub fn position(&self, node: usize) -> usize {
        self.committed + self.tree.depth(node)
    }

    /// A node's time, row and column, by which RoPE turns it. In text they are equal. All of an image has
    /// one time, from which its rows and columns count, and the text after it goes on from the largest.
    pub fn coordinates(&self, node: usize) -> [usize; 3] {
        let position = self.position(node) / self.turned_in_runs * self.turned_in_runs;
        let mut saved = 0;
        for &ImageSpan { start, rows, columns } in &self.images {
            match position.checked_sub(start) {
                None => break,
                Some(index) if index < rows * columns => {
                    return [0, index / columns, index % columns].map(|own| start - saved + own);
                }
                Some(_) => saved += rows * columns - rows.max(columns),
            }
        }
        [position - saved; 3]
    }

    /// The slot of a committed position, or of node `entry - committed`.
    pub fn slot(&self, entry: usize) -> usize {
        self.pages[entry / PAGE_LEN] as usize * PAGE_LEN + entry % PAGE_LEN
    }

    /// The slot of a position up to a node's own, in the text that leads to that node.
    pub fn slot_at(&self, node: usize, position: usize) -> usize {
        let is_chain = self.tree.depth(node) == node;
        if position < self.committed || is_chain {
            return self.slot(position);
        }
        let ancestor = self.lineage(node).nth(self.position(node) - position);
        self.slot(self.committed + ancestor.expect("each depth has an ancestor"))
    }

    /// A node and its ancestors, deepest first.
    pub fn lineage(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.tree.parent(node))
    }
}

impl Layout {
    /// A pass with no rows.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the rows of `tree`, for which `table` has reserved room, and returns the root's row.
    pub fn push(&mut self, sequence: usize, tree: Tree, table: &BlockTable) -> usize {
        assert!(
            table.len() + tree.width() <= table.pages().len() * PAGE_LEN,
            "no room is reserved for the tree"
        );
        let first_row = self.rows();
        self.segments.push(Segment {
            sequence,
            is_kept: false,
            first_row,
            tree,
            committed: table.len(),
            pages: table.pages().to_vec(),
            images: Vec::new(),
            turned_in_runs: 1,
        });
        first_row
    }

    /// Says that the tree which was added last is a chain that will be committed whole.
    pub fn keep_last(&mut self) {
        let last = self.segments.last_mut().expect("a tree has been added");
        assert_eq!(
            last.tree.depth(last.tree.width() - 1) + 1,
            last.tree.width(),
            "only a chain can be kept"
        );
        last.is_kept = true;
    }

    /// Gives the sequence that was added last its images.
    pub fn set_images(&mut self, images: &[ImageSpan]) {
        self.segments.last_mut().expect("a tree has been added").images = images.to_vec();
    }

    /// Gives every node the [coordinates](Segment::coordinates) of the first position in its run of `len`.
    pub fn turn_in_runs(&mut self, len: usize) {
        self.segments.iter_mut().for_each(|segment| segment.turned_in_runs = len);
    }

    /// Adds to the rows that [`pick_rows`](crate::Backend::pick_rows) copies.
    pub fn pick(&mut self, rows: impl IntoIterator<Item = usize>) {
        self.picks.extend(rows);
    }

    /// The sequences.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The picked rows.
    pub fn picks(&self) -> &[usize] {
        &self.picks
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.segments.last().map_or(0, |last| last.rows().end)
    }

    /// Each row's segment and node, in order.
    pub fn nodes(&self) -> impl Iterator<Item = (&Segment, usize)> {
        self.segments
            .iter()
            .flat_map(|segment| (0..segment.tree.width()).map(move |node| (segment, node)))
    }

    /// The number of pages that a cache must hold for this pass.
    pub fn pages(&self) -> usize {
        self.segments
            .iter()
            .flat_map(|segment| &segment.pages)
            .max()
            .map_or(0, |&last| last as usize + 1)
    }
}

#[test]
fn text_goes_on_from_the_longer_side_of_each_image() {
    let mut pages = blockdraft_kv::PageMap::new();
    let mut layout = Layout::new();
    layout.push(0, Tree::chain(&[0; 12]), pages.reserve(0, 12));
    let spans = [(1, 2, 3), (8, 3, 1)];
    layout.set_images(&spans.map(|(start, rows, columns)| ImageSpan { start, rows, columns }));
    let found = Vec::from_iter(layout.nodes().map(|(segment, node)| segment.coordinates(node)));
    let first = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]];
    let second = [[5, 5, 5], [5, 6, 5], [5, 7, 5]];
    assert_eq!(found, [&[[0; 3]][..], &first, &[[4; 3]], &second, &[[8; 3]]].concat());
}
