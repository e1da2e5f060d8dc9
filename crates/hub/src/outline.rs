//! Opening a model without its matrices.
//!
//! An outline is a temporary file of the real size, with holes wherever nothing was fetched. So the
//! usual readers check it, and it takes little room. The cache keeps only the fetched pieces, which
//! nothing can mistake for a model.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use blockdraft_formats::{Checkpoint, FormatError, Tensor};
use tempfile::TempDir;

use crate::cache::{self, Snapshot};
use crate::error::{Result, on_disk};
use crate::{Extent, Hub, HubError};

/// A header's length is not known until it has been read, so it is fetched in growing steps.
const HEADER_STEPS: Range<u64> = 8 << 10..4 << 20;
/// Vectors this close are fetched by one request.
const MOST_GAP: u64 = 4 << 10;

impl Hub {
    /// Opens `entry`, whose `files` are either cached or weights.
    pub(crate) fn outline(
        &self,
        snapshot: &Snapshot,
        entry: &str,
        files: &[String],
        extent: Extent,
    ) -> Result<(Checkpoint, TempDir)> {
        let scratch =
            TempDir::with_prefix("blockdraft-").map_err(on_disk(&std::env::temp_dir()))?;
        let root = scratch.path().join(&snapshot.repository);
        let (cached, absent): (Vec<_>, Vec<_>) = files.iter().partition(|name| snapshot.has(name));
        for name in cached {
            let path = snapshot.path(name);
            cache::link(&path.canonicalize().map_err(on_disk(&path))?, &root.join(name))?;
        }
        let sketch = |name| Sketch { hub: self, snapshot, name, path: root.join(name) };
        let sketches = Vec::from_iter(absent.into_iter().map(|name| sketch(name.as_str())));
        sketches.iter().try_for_each(Sketch::add_header)?;
        let open =
            || Checkpoint::open(root.join(entry)).map_err(|e| unsupported(e.into(), &scratch));
        if extent == Extent::Vectors {
            let headers = open()?;
            let ranges = Vec::from_iter(sketches.iter().map(|sketch| sketch.vectors(&headers)));
            drop(headers);
            sketches.iter().zip(ranges).try_for_each(|(sketch, ranges)| sketch.add(&ranges))?;
        }
        Ok((open()?, scratch))
    }

    /// The bytes of a file, whether or not it is cached.
    pub(crate) fn size_of(&self, snapshot: &Snapshot, name: &str) -> Result<u64> {
        let noted = snapshot.pieces(name).join("size");
        let cached = snapshot.path(name).metadata().ok().map(|file| file.len());
        if let Some(size) = cached.or_else(|| fs::read_to_string(&noted).ok()?.parse().ok()) {
            return Ok(size);
        }
        let size = self.remote(name)?.find(snapshot, name)?.size;
        snapshot.keep_piece(name, "size", size.to_string().as_bytes())?;
        Ok(size)
    }
}

/// A fault in an outline, with its files named as on the hub.
pub(crate) fn unsupported(error: HubError, scratch: &TempDir) -> HubError {
    let folder = format!("{}{}", scratch.path().display(), MAIN_SEPARATOR);
    HubError::Unsupported {
        cause: error.to_string().replace(&folder, "").replace(MAIN_SEPARATOR, "/"),
    }
}

/// The outline of one file.
struct Sketch<'a> {
    hub: &'a Hub,
    snapshot: &'a Snapshot,
    name: &'a str,
    path: PathBuf,
}

impl Sketch<'_> {
    fn add_header(&self) -> Result<()> {
        let (size, mut read) = (self.hub.size_of(self.snapshot, self.name)?, 0);
        cache::make_folder_for(&self.path)?;
        let file =
            blockdraft_system::create_sparse_file(&self.path).map_err(on_disk(&self.path))?;
        while read < size && (read == 0 || self.ends_in_its_header()) {
            let step = (3 * read).clamp(HEADER_STEPS.start, HEADER_STEPS.end);
            let range = read..size.min(read + step);
            read = range.end;
            self.add(&[range])?;
        }
        file.set_len(size).map_err(on_disk(&self.path))
    }

    fn ends_in_its_header(&self) -> bool {
        let opened = Checkpoint::open(&self.path);
        matches!(opened, Err(FormatError::Truncated { part, .. }) if part == "its header")
    }

    /// Where this file's norms, scales and convolution kernels lie.
    fn vectors(&self, headers: &Checkpoint) -> Vec<Range<u64>> {
        let is_vector = |tensor: &Tensor<'_>| {
            let longest = tensor.shape().iter().max().unwrap_or(&1);
            tensor.shape().iter().product::<usize>() <= 8 * longest
        };
        let own = headers.tensors().filter(|tensor| Path::new(tensor.file()) == self.path);
        let mut places = Vec::from_iter(own.filter(is_vector).map(|tensor| tensor.place()));
        places.sort_by_key(|place| place.start);
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (start, end) in places.iter().map(|place| (place.start as u64, place.end as u64)) {
            match ranges.last_mut() {
                Some(last) if start <= last.end + MOST_GAP => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        ranges
    }

    /// Fills in these ranges, from the cache or else from the hub.
    fn add(&self, ranges: &[Range<u64>]) -> Result<()> {
        let outline = File::options().write(true).open(&self.path).map_err(on_disk(&self.path))?;
        let place = |range: &Range<u64>, bytes: &[u8]| {
            let mut outline = &outline;
            let placed =
                outline.seek(SeekFrom::Start(range.start)).and_then(|_| outline.write_all(bytes));
            placed.map_err(on_disk(&self.path))
        };
        let piece = |range: &Range<u64>| format!("{}-{}", range.start, range.end);
        // Each piece is read at most once: another run removes them all when it has the whole file.
        let mut absent = Vec::new();
        for range in ranges {
            match fs::read(self.snapshot.pieces(self.name).join(piece(range))) {
                Ok(bytes) if bytes.len() as u64 == range.end - range.start => place(range, &bytes)?,
                _ => absent.push(range.clone()),
            }
        }
        if absent.is_empty() {
            return Ok(());
        }
        let remote = self.hub.remote(self.name)?;
        remote.read_pieces(&remote.find(self.snapshot, self.name)?, &absent, |range, bytes| {
            place(range, bytes)?;
            self.snapshot.keep_piece(self.name, &piece(range), bytes)
        })
    }
}
