//! Images, and their places in a prompt.

#[cfg(feature = "images")]
mod files;
mod markup;

use std::fmt;
use std::sync::Arc;

use blockdraft_models::Pixels;

/// An image's place, for a model whose positions follow its rows and columns.
pub(crate) use blockdraft_backend::ImageSpan as Grid;

pub use self::markup::has_vision;
pub(crate) use self::markup::{ImageMarkup, Placed};
use crate::Error;
use crate::digest::{Digest, digest};
use crate::error::Result;

/// A decoded image: upright, in RGB, and over white where it was transparent. Clones share pixels.
#[derive(Clone)]
pub struct Image {
    pub(crate) name: String,
    pixels: Arc<Pixels>,
    digest: Digest,
    pixel_count: usize,
}

impl Image {
    /// An image of whole rows, top first, each of `width` pixels of three bytes. Messages call it `name`.
    pub fn from_rgb(name: &str, rgb: Vec<u8>, width: usize) -> Result<Image> {
        let digest = digest([&width.to_le_bytes()[..], &rgb]);
        let bytes = rgb.len();
        let pixels = Pixels::new(rgb, width).ok_or_else(|| Error::Image {
            file: name.to_owned(),
            cause: format!("its {bytes} bytes are not one or more rows of {width} pixels"),
        })?;
        Ok(Image {
            name: name.to_owned(),
            pixels: Arc::new(pixels),
            digest,
            pixel_count: bytes / 3,
        })
    }

    /// Its width times its height.
    pub fn pixel_count(&self) -> usize {
        self.pixel_count
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Image").field(&self.name).finish()
    }
}

#[cfg(test)]
#[test]
fn raw_pixels_are_whole_rows_and_their_width_tells_images_apart() {
    let [wide, tall] = [3, 2].map(|width| Image::from_rgb("raw", vec![7; 18], width).unwrap());
    assert_eq!((wide.pixel_count(), tall.pixel_count()), (6, 6));
    assert_ne!(wide.digest, tall.digest);
    for (bytes, width) in [(18, 4), (0, 1), (18, 0), (18, usize::MAX)] {
        let image = Image::from_rgb("raw", vec![7; bytes], width);
        blockdraft_testkit::assert_refused(image, &["raw", "rows of"]);
    }
}
