//! Image files.

use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use blockdraft_models::Pixels;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use super::Image;
use crate::Error;
use crate::digest::digest;
use crate::error::Result;

const MOST_FILE_BYTES: u64 = 256 << 20;
/// Above a 108-megapixel photograph. A small file can claim far more.
const MOST_PIXELS: u64 = 1 << 27;
const MOST_SIDE: u32 = 65_535;
const MOST_DECODED_BYTES: u64 = 512 << 20;

impl Image {
    /// Reads a PNG, JPEG or WebP file, whatever its name ends in.
    pub fn open(path: impl AsRef<Path>) -> Result<Image> {
        Image::decode(&path.as_ref().display().to_string(), &Image::read_file(&path)?)
    }

    /// The bytes of such a file, for a caller that keeps them.
    pub fn read_file(path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let file = path.as_ref().display().to_string();
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|source| source.take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes));
        let cause = match read {
            Ok(len) if len as u64 <= MOST_FILE_BYTES => return Ok(bytes),
            Ok(_) => format!("it is larger than {} MiB", MOST_FILE_BYTES >> 20),
            Err(error) => error.to_string(),
        };
        Err(Error::Image { file, cause })
    }

    /// Decodes the bytes of such a file. Messages call it `name`.
    pub fn decode(name: &str, bytes: &[u8]) -> Result<Image> {
        Image::decode_within(name, bytes, &mut { MOST_PIXELS })
    }

    /// The same, unless it has more pixels than `allowance`, from which they are taken. That is known
    /// before any is decoded.
    pub fn decode_within(name: &str, bytes: &[u8], allowance: &mut u64) -> Result<Image> {
        let before = *allowance;
        let pixels = decode(bytes, allowance)
            .map_err(|cause| Error::Image { file: name.to_owned(), cause })?;
        Ok(Image {
            name: name.to_owned(),
            pixels: Arc::new(pixels),
            digest: digest([bytes]),
            pixel_count: (before - *allowance) as usize,
        })
    }
}

fn decode(bytes: &[u8], allowance: &mut u64) -> std::result::Result<Pixels, String> {
    let format = image::guess_format(bytes)
        .ok()
        .filter(|format| [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP].contains(format))
        .ok_or("it is not a PNG, JPEG or WebP file")?;
    if is_cut_short(format, bytes) {
        return Err("it is truncated".to_owned());
    }
    let damaged = |error| match error {
        ImageError::Limits(_) => {
            format!("it is too large to decode in {} MiB", MOST_DECODED_BYTES >> 20)
        }
        _ => format!("it is damaged or truncated: {error}"),
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MOST_DECODED_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    let most = MOST_PIXELS.min(*allowance);
    if width.max(height) > MOST_SIDE || pixels > most || decoder.total_bytes() > MOST_DECODED_BYTES
    {
        return Err(format!(
            "at {width} × {height} pixels it is too large: the limits are {MOST_SIDE} a side, \
             {most} in all, and {} MiB decoded",
            MOST_DECODED_BYTES >> 20
        ));
    }
    *allowance -= pixels;
    // Broken metadata is no reason to refuse sound pixels.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = over_white(DynamicImage::from_decoder(decoder).map_err(damaged)?);
    image.apply_orientation(orientation);
    let width = image.width() as usize;
    Ok(Pixels::new(image.into_bytes(), width).ok_or("it has no pixels")?)
}

/// The JPEG and WebP decoders may make up what is missing, and say nothing.
fn is_cut_short(format: ImageFormat, bytes: &[u8]) -> bool {
    match (format, bytes) {
        (ImageFormat::Jpeg, [_, _, segments @ ..]) => {
            let mut rest = segments;
            // Skips to the first scan, since a thumbnail before it has an end marker of its own.
            while let [0xff, marker, high, low, ..] = *rest
                && marker != 0xda
            {
                let len = 2 + usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(if marker == 0xff { 1 } else { len }..).unwrap_or_default();
            }
            !rest.windows(2).any(|pair| pair == [0xff, 0xd9])
        }
        (ImageFormat::WebP, &[_, _, _, _, a, b, c, d, ref rest @ ..]) => {
            rest.len() < u32::from_le_bytes([a, b, c, d]) as usize
        }
        _ => false,
    }
}

/// Merely dropping alpha would turn dark text on a clear ground into a black square.
fn over_white(image: DynamicImage) -> DynamicImage {
    if !image.color().has_alpha() {
        return image.into_rgb8().into();
    }
    let image = image.into_rgba8();
    let blend = |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        image::Rgb(
            [red, green, blue].map(|level| (255 - ((255 - level) * alpha + 127) / 255) as u8),
        )
    };
    image::RgbImage::from_fn(image.width(), image.height(), blend).into()
}

#[cfg(test)]
mod tests {
    use blockdraft_formats::Checkpoint;
    use blockdraft_models::{ModelConfig, VisionConfig};
    use blockdraft_testkit::{Tensors, assert_close, assert_refused, fixture};
    use image::{GrayImage, RgbImage, RgbaImage};

    use super::*;

    fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
        let mut bytes = Cursor::new(Vec::new());
        image.into().write_to(&mut bytes, format).unwrap();
        bytes.into_inner()
    }

    fn picture() -> RgbImage {
        image::open(fixture("glimmer/image.png")).unwrap().into_rgb8()
    }

    #[test]
    fn patches_are_those_of_the_models_own_processor() {
        let checkpoint = Checkpoint::open(fixture("glimmer")).unwrap();
        let config = VisionConfig::read(&checkpoint, &ModelConfig::read(&checkpoint).unwrap());
        let image = Image::open(fixture("glimmer/image.png")).unwrap();
        let golden = Tensors::golden("glimmer").floats("image.pixel_values");
        let expected = Vec::from_iter(golden.chunks(1176).flat_map(|both| &both[..588]).copied());
        // Resamplers round their weights differently, which moves a level by up to 2.
        let found = config.unwrap().patches(&image.pixels);
        assert_close(found.values(), &expected, 2.001 / 127.5, "pixels");
    }

    #[test]
    fn patches_are_those_of_qwens_processor() {
        let checkpoint = Checkpoint::open(fixture("qwen35vision")).unwrap();
        let config = VisionConfig::read(&checkpoint, &ModelConfig::read(&checkpoint).unwrap());
        let (config, golden) = (config.unwrap(), Tensors::golden("qwen35vision"));
        let corner = image::imageops::crop_imm(&picture(), 0, 0, 13, 9).to_image();
        for (name, image, levels) in [
            ("wide", Image::open(fixture("qwen35vision/wide.png")), 0.0),
            ("shrunk", Image::open(fixture("glimmer/image.png")), 1.0),
            ("grown", Image::from_rgb("corner", corner.into_raw(), 13), 1.0),
        ] {
            let found = config.patches(&image.unwrap().pixels);
            let expected = golden.floats(&format!("{name}.patches"));
            assert_close(found.values(), &expected, (levels + 0.001) / 127.5, name);
        }
    }

    #[test]
    fn grey_and_alpha_become_rgb_over_white() {
        let grey = GrayImage::from_raw(2, 1, vec![7, 200]).unwrap();
        let clear = RgbaImage::from_raw(2, 1, vec![9, 8, 7, 255, 0, 0, 0, 0]).unwrap();
        for (bytes, rgb) in [
            (encoded(grey, ImageFormat::Png), [7, 7, 7, 200, 200, 200]),
            (encoded(clear.clone(), ImageFormat::Png), [9, 8, 7, 255, 255, 255]),
            (encoded(clear, ImageFormat::WebP), [9, 8, 7, 255, 255, 255]),
        ] {
            assert!(decode(&bytes, &mut 2).ok() == Pixels::new(rgb.to_vec(), 2), "{rgb:?}");
        }
    }

    #[test]
    fn exif_rotation_is_applied() {
        let plain = encoded(picture(), ImageFormat::Jpeg);
        // One entry: orientation 6, a quarter turn clockwise.
        let exif = b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
        let upright = image::load_from_memory(&plain).unwrap().rotate90().into_bytes();
        assert!(
            decode(&[&plain[..2], exif, &plain[2..]].concat(), &mut { MOST_PIXELS }).ok()
                == Pixels::new(upright, 75)
        );
    }

    #[test]
    fn a_truncated_file_is_refused_in_every_format() {
        for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP] {
            let whole = encoded(picture(), format);
            Image::decode("whole", &whole).unwrap();
            for len in [20, 200, whole.len() / 2, whole.len() - 100] {
                assert_refused(
                    Image::decode("half.img", &whole[..len]),
                    &["half.img", "truncated"],
                );
            }
        }
    }

    #[test]
    fn a_small_file_cannot_claim_a_huge_image() {
        let mut bytes = encoded(picture(), ImageFormat::Jpeg);
        let frame = bytes.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
        bytes[frame + 5..][..4].copy_from_slice(&[60_000_u16.to_be_bytes(); 2].concat());
        assert_refused(Image::decode("bomb", &bytes), &["bomb", "60000 × 60000", "too large"]);
    }
}
